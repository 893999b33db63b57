"""Each implementation's way to run a workload, on the same inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flash_attn
from flash_attn.benchmark.results import CUDNN, FLASH, FP8_GROUPS, OURS, OURS_FP8, SDPA
from flash_attn.benchmark.workloads import Workload

Call = Callable[[], Tensor]
_Inputs = tuple[Tensor, Tensor, Tensor]


class Contender(NamedTuple):
    """`call` returns the output. It must run inside `context()`."""

    name: str
    call: Call
    context: Callable[[], AbstractContextManager[object]] = nullcontext


def make_inputs(work: Workload, device: torch.device) -> _Inputs:
    """Random q, k and v: packed if the lengths differ, except in a cache."""
    batch, longest = len(work.keys), max(work.keys)
    packed = work.ragged and not work.cached
    q_lengths = work.query_lengths
    q_rows = (sum(q_lengths),) if packed or work.prefill else (batch, q_lengths[0])
    k_rows = (sum(work.keys),) if packed else (batch, longest)

    def randn(*shape: int) -> Tensor:
        values = torch.randn(*shape, work.dim, dtype=torch.float16, device=device)
        return values.to(work.dtype).requires_grad_(work.backward)

    return randn(*q_rows, work.heads), randn(*k_rows, work.kv_heads), randn(*k_rows, work.kv_heads)


def contenders(work: Workload, qkv: _Inputs) -> Iterator[Contender]:
    """Ours, and those of PyTorch's backends that have such a call."""
    if work.group in FP8_GROUPS:
        q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in qkv)
        yield Contender(OURS_FP8, _ours(work, qkv[0] if work.cached else q, k, v))
    yield Contender(OURS, _ours(work, *qkv))
    on_gpu = qkv[0].is_cuda
    if work.dtype.itemsize == 1:
        return
    if fits_sdpa(work):
        call = _sdpa(work, *qkv)
        if work.mask or work.dim > 256:
            yield Contender(SDPA, call)
        else:
            yield Contender(FLASH, call, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))
        if on_gpu and work.dim <= 256:
            yield Contender(CUDNN, call, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION))
    elif on_gpu:
        yield Contender(FLASH, _pytorch_flash(work, *qkv))


def family_contenders(work: Workload, qkv: _Inputs) -> Iterator[Contender]:
    """Ours as it is set up, and then forced to each family that the device can run."""
    call = _ours(work, *qkv)
    yield Contender(OURS, call)
    for family in families_of(qkv[0].device):
        yield Contender(family, call, partial(flash_attn.use_backend, family))


def families_of(device: torch.device) -> tuple[str, ...]:
    """Those that could be the fastest on it."""
    if device.type != "cuda":
        return ("reference",)
    if torch.version.hip:
        return ("triton",)
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        return ("turing", "triton") if capability == (7, 5) else ("triton",)
    return ("hopper", "portable", "triton") if capability == (9, 0) else ("portable", "triton")


def fits_sdpa(work: Workload) -> bool:
    """`scaled_dot_product_attention` has equal lengths, no window, and a top-left causal mask."""
    return not (work.ragged or work.window or (work.causal and (work.queries or 1) > 1))


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def _packed_lengths(work: Workload, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = work.query_lengths, work.keys
    return _offsets(queries, device), _offsets(keys, device), max(queries), max(keys)


def _mask(work: Workload, q: Tensor) -> Tensor | None:
    """A bias that falls with distance, or a causal mask with an open first quarter."""
    if not work.mask:
        return None
    keys = torch.arange(work.keys[0], device=q.device)
    if work.mask == "prefix":
        return (keys[:, None] >= keys) | (keys < len(keys) // 4)
    slopes = torch.linspace(0, -1, work.heads, device=q.device).view(1, -1, 1, 1)
    return (slopes * (keys[:, None] - keys).abs().log1p()).to(q.dtype)


def _ours(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if work.cached:
        return _our_decode(work, q, k, v)
    mask = _mask(work, q)
    if work.mask == "bias":
        return lambda: flash_attn.flash_attn_func(q, k, v, attn_bias=mask)
    if mask is not None:
        prepared = flash_attn.prepare_mask(mask)
        return lambda: flash_attn.flash_attn_func(q, k, v, block_mask=prepared)
    options = work.dropout, None, work.causal, (work.window or -1, -1)
    if not work.ragged:
        return lambda: flash_attn.flash_attn_func(q, k, v, *options)
    lengths = _packed_lengths(work, q.device)
    return lambda: flash_attn.flash_attn_varlen_func(q, k, v, *lengths, *options)


def _our_decode(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    lengths, table = _packed_lengths(work, q.device), None
    if work.page:  # PyTorch has no paged call, so it reads the same values in one piece
        k, v = (cache.view(-1, work.page, work.kv_heads, work.dim) for cache in (k, v))
        order = torch.randperm(len(k), device=q.device)
        k, v = (cache.view(torch.uint8)[order].view(cache.dtype) for cache in (k, v))
        table = order.argsort().int().view(len(work.keys), -1)
    if work.prefill:
        return lambda: flash_attn.flash_attn_varlen_func(
            q, k, v, *lengths, causal=True, block_table=table
        )
    used = lengths[1].diff()
    return lambda: flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=used, block_table=table, causal=work.causal
    )


def _sdpa(work: Workload, *qkv: Tensor) -> Call:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    options = _mask(work, qkv[0]), work.dropout, work.causal and not work.queries
    if work.heads == work.kv_heads:
        return lambda: scaled_dot_product_attention(q, k, v, *options)
    return lambda: scaled_dot_product_attention(q, k, v, *options, enable_gqa=True)


def _pytorch_flash(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The operator beneath `sdpa`, which has windows, packing and a bottom-right causal mask."""
    *offsets, longest_q, longest_k = _packed_lengths(work, q.device)
    shape = q.shape
    if work.ragged and work.cached:
        q = q.view(-1, work.heads, work.dim)
        k, v = (torch.cat([x[:n] for x, n in zip(t, work.keys, strict=True)]) for t in (k, v))
    layout = offsets if work.ragged else (None, None)
    window = {"window_size_left": work.window, "window_size_right": 0} if work.window else {}
    arguments = q, k, v, *layout, longest_q, longest_k, work.dropout, work.causal, False
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0].view(shape)
