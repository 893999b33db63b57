"""Runs a request on real tensors: check it, allocate the results, let a backend fill them."""

import torch
from torch import Tensor

from flash_attn.backends import reference
from flash_attn.backends.selection import Backend, select
from flash_attn.core.checks import check
from flash_attn.core.request import Backprop, Request, Sizes
from flash_attn.dispatch import repeats
from flash_attn_dist.errors import Problem

_FP8 = torch.float8_e4m3fn


def forward(request: Request, wants_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    """The output, and the LSE if it is wanted."""
    signature = repeats.signature(request)
    repeat = repeats.recall(signature)
    sizes = check(request) if repeat is None else repeat.sizes
    out = new_out(request, sizes)
    lse = new_lse(request, sizes) if wants_lse else None
    if repeat is not None and repeat.launch(request.q, request.k, request.v, out, lse):
        return out, lse
    if request.seqused_q is not None:  # backends skip the rows that it leaves out
        out.zero_()
        if lse is not None:
            lse.fill_(request.blind_lse)
    launch = _backend(request, sizes).forward(request, sizes, out, lse)
    if signature is not None and launch is not None:
        repeats.remember(signature, repeats.Repeat(sizes, launch))
    return out, lse


def backward(request: Request, backprop: Backprop) -> Tensor:
    """Fill dq, dk and dv. Returns delta = sum(dout * out) - dlse, laid out as the LSE."""
    sizes = check(request)
    delta = new_lse(request, sizes)
    _check_backprop(request, sizes, backprop, delta.shape)
    backprop.lse = backprop.lse.contiguous()
    if backprop.dlse is not None:
        backprop.dlse = backprop.dlse.contiguous()
    if request.seqused_q is not None:
        backprop.dq.zero_()
        delta.zero_()
    if request.seqused_k is not None or request.leftpad_k is not None:
        backprop.dk.zero_()
        backprop.dv.zero_()
    _backend(request, sizes).backward(request, sizes, backprop, delta)
    return delta


def new_out(request: Request, sizes: Sizes) -> Tensor:
    """An uninitialised, contiguous output."""
    q = request.q
    dtype = q.dtype
    if sizes.value_dim == sizes.head_dim and dtype is not _FP8:  # the quickest way to allocate
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    shape = (*q.shape[:-1], sizes.value_dim)
    return q.new_empty(shape, dtype=torch.bfloat16 if dtype is _FP8 else dtype)


def new_lse(request: Request, sizes: Sizes) -> Tensor:
    """An uninitialised LSE."""
    lead = (sizes.batch,) if request.cu_seqlens_q is None else ()
    return request.q.new_empty(*lead, sizes.heads, sizes.q_rows, dtype=torch.float32)


def _backend(request: Request, sizes: Sizes) -> Backend:
    backend = select(request.q.device, request.q.dtype)
    if all((sizes.batch, sizes.heads, sizes.q_rows, sizes.k_rows, sizes.k_batches, sizes.max_k)):
        return backend
    return reference  # nothing to multiply, so the kernels need not handle empty tensors


def _check_backprop(
    request: Request, sizes: Sizes, backprop: Backprop, lse_shape: torch.Size
) -> None:
    q = request.q
    if q.dtype is _FP8:
        raise Problem("FP8 attention has no backward pass", fix="train in bfloat16 or float16")
    if request.page_table is not None or request.batch_index is not None:
        raise Problem(
            "attention over a paged or indexed cache has no backward pass",
            fix="gather k and v into packed tensors first",
        )
    out_shape = (*q.shape[:-1], sizes.value_dim)
    for name, tensor, shape, dtype in (
        ("out", backprop.out, out_shape, q.dtype),
        ("dout", backprop.dout, out_shape, q.dtype),
        ("softmax_lse", backprop.lse, lse_shape, torch.float32),
        ("dq", backprop.dq, q.shape, q.dtype),
        ("dk", backprop.dk, request.k.shape, q.dtype),
        ("dv", backprop.dv, request.v.shape, q.dtype),
    ):
        if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != q.device:
            raise Problem(
                f"{name} must be {tuple(shape)} {dtype} on {q.device}, "
                f"not {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
            )
