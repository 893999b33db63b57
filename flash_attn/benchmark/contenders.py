"""Each implementation's way to run a workload, on the same inputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flash_attn
from flash_attn.benchmark.results import CUDNN, FLASH, OURS, OURS_FP8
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
    packed = work.ragged and work.group != "decode"
    q_rows = (sum(work.keys),) if packed else (batch, work.queries or longest)
    k_rows = (sum(work.keys),) if packed else (batch, longest)
    randn = partial(torch.randn, dtype=work.dtype, device=device, requires_grad=work.backward)
    k, v = (randn(*k_rows, work.kv_heads, work.dim) for _ in "kv")
    return randn(*q_rows, work.heads, work.dim), k, v


def contenders(work: Workload, qkv: _Inputs) -> Iterator[Contender]:
    """Ours, and those of PyTorch's backends that have such a call."""
    if work.group == "fp8":
        q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in qkv)
        yield Contender(OURS_FP8, _ours(work, q, k, v))
    yield Contender(OURS, _ours(work, *qkv))
    on_gpu = qkv[0].is_cuda
    if not work.ragged and work.window is None:
        call = _sdpa(work, *qkv)
        yield Contender(FLASH, call, partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION))
        if on_gpu:
            yield Contender(CUDNN, call, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION))
    elif on_gpu and work.group != "decode":
        yield Contender(FLASH, _pytorch_flash(work, *qkv))


def _offsets(work: Workload, device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(work.keys)], dtype=torch.int32, device=device)


def _ours(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if work.group == "decode":
        return _our_decode(work, q, k, v)
    causal, window = work.causal, (work.window or -1, -1)
    if not work.ragged:
        return lambda: flash_attn.flash_attn_func(q, k, v, causal=causal, window_size=window)
    offsets, longest = _offsets(work, q.device), max(work.keys)
    return lambda: flash_attn.flash_attn_varlen_func(
        q, k, v, offsets, offsets, longest, longest, causal=causal, window_size=window
    )


def _our_decode(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    lengths, table = _offsets(work, q.device).diff(), None
    if work.page:  # PyTorch has no paged call, so it reads the same bytes in one piece
        k, v = (cache.view(-1, work.page, work.kv_heads, work.dim) for cache in (k, v))
        table = torch.randperm(len(k), dtype=torch.int32, device=q.device).view(len(q), -1)
    return lambda: flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=lengths, block_table=table
    )


def _sdpa(work: Workload, *qkv: Tensor) -> Call:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    if work.heads == work.kv_heads:
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=work.causal)
    return lambda: scaled_dot_product_attention(q, k, v, is_causal=work.causal, enable_gqa=True)


def _pytorch_flash(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """Windows and packed sequences, which only the operator beneath `sdpa` offers."""
    offsets, longest = _offsets(work, q.device) if work.ragged else None, max(work.keys)
    window = {"window_size_left": work.window, "window_size_right": 0} if work.window else {}
    arguments = q, k, v, offsets, offsets, longest, longest, 0.0, work.causal, False
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]
