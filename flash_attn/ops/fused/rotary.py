"""The rotary embedding (RoPE) of some or all heads of a tensor, with its gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn.core import rotation as arithmetic
from flash_attn.core.torch_compat import in_dispatch_mode
from flash_attn.ops.fused.dispatch import mark_written, needs_gradient, runs_kernels


class Rotation(NamedTuple):
    """How to rotate x. Its tensors are contiguous, and on x's device.

    x is (total, heads, dim) with `cu_seqlens`. Otherwise it is (batch, length, heads, dim) or
    (batch, length, parts, heads, dim), and its axis 2 may hold q, then k, then v.
    """

    cos: Tensor
    sin: Tensor
    cos_k: Tensor | None  # None if k has the same tables
    sin_k: Tensor | None
    offsets: int | Tensor  # the position of each sequence's first row
    cu_seqlens: Tensor | None
    q_stop: int | None  # where q and k end on axis 2; None if x is all q
    k_stop: int | None
    interleaved: bool
    conjugate: bool


def rotate(x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
    """In place it accepts even a leaf or an unbound view, which autograd would refuse.

    The gradient flows through the tensor that is returned.
    """
    tables = rotation[:4]
    fused = runs_kernels(x, *tables) and _suits_the_kernel(x, rotation, inplace)
    if not needs_gradient(x, *tables):
        return _launch(x, rotation, inplace) if fused else _in_pytorch(x, rotation, inplace)
    # Selective checkpointing may keep x, and hand it to us again when it recomputes.
    inplace = inplace and (torch.compiler.is_compiling() or not in_dispatch_mode())
    if fused:
        rotated: Tensor = _Rotate.apply(x, rotation, inplace)
        return rotated
    rotated = _in_pytorch(x.clone() if inplace else x, rotation, inplace=False)
    if inplace and torch.compiler.is_dynamo_compiling():
        torch.ops.flash_attn.overwrite(x, rotated)
    elif inplace:
        x.data.copy_(rotated.detach())
    return rotated


def _suits_the_kernel(x: Tensor, rotation: Rotation, inplace: bool) -> bool:
    """PyTorch takes learnt, empty or unlike tables, and refuses to write rows that overlap."""
    cos, _, cos_k, _ = tables = rotation[:4]
    if needs_gradient(*tables) or (inplace and 0 in x.stride()):
        return False
    return cos.numel() > 0 and (cos_k is None or cos_k.shape == cos.shape)


def _launch(x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
    from flash_attn.ops.fused.kernels import rotary

    if inplace:
        mark_written(x)
    return rotary.rotate(x, rotation, inplace)


class _Rotate(torch.autograd.Function):
    """The gradient is the opposite rotation, so derivatives of every order work."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
        ctx.save_for_backward(*(f if isinstance(f, Tensor) else None for f in rotation))
        ctx.options = [None if isinstance(f, Tensor) else f for f in rotation]
        return _launch(x.data, rotation, inplace)  # an alias, whose version is not x's

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        saved = Rotation._make(option if tensor is None else tensor for tensor, option in pairs)
        return rotate(dout, saved._replace(conjugate=not saved.conjugate), False), None, None


def _in_pytorch(x: Tensor, rotation: Rotation, inplace: bool) -> Tensor:
    positions = _positions(x, rotation.offsets, rotation.cu_seqlens)
    positions = positions[..., None] if x.dim() == 5 else positions

    def turn(part: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        sin = -sin if rotation.conjugate else sin
        turned = arithmetic.rotate(part, cos, sin, positions, rotation.interleaved)
        return part.copy_(turned) if inplace else turned

    cos, sin, cos_k, sin_k = rotation[:4]
    if rotation.k_stop is None:
        return turn(x, cos, sin)
    q_stop, k_stop = rotation.q_stop, rotation.k_stop
    if cos_k is None or sin_k is None:
        parts = [turn(x[:, :, :k_stop], cos, sin)]
    else:
        parts = [turn(x[:, :, :q_stop], cos, sin), turn(x[:, :, q_stop:k_stop], cos_k, sin_k)]
    return x if inplace else torch.cat((*parts, x[:, :, k_stop:]), 2)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        rows = torch.arange(x.shape[1], device=x.device)
        return rows + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    rows = torch.arange(x.shape[0], device=x.device)
    ends = cu_seqlens[1:].long().cummax(0).values  # a buffer may end in zeros
    sequence = torch.bucketize(rows, ends, right=True).clamp(max=ends.shape[0] - 1)
    first = offsets[sequence] if isinstance(offsets, Tensor) else offsets
    return rows - cu_seqlens[sequence] + first


def _overwrite(x: Tensor, values: Tensor) -> None:
    """Copy into x: as part of the graph if autograd allows that, and otherwise unseen by it."""
    try:
        x.copy_(values)
    except RuntimeError:
        x.data.copy_(values.detach())


# Dynamo can neither catch that error nor foresee it. It leaves an operator to the next tracer.
torch.library.define("flash_attn::overwrite", "(Tensor(a!) x, Tensor values) -> ()")
torch.library.impl("flash_attn::overwrite", "CompositeImplicitAutograd", _overwrite)
