"""The rotary embedding of dense or packed sequences."""

from collections.abc import Callable

import torch
from torch import Tensor

from flash_attn.core.rotation import rotate
from flash_attn_dist.errors import Problem


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn the leading features of each row by the angles of its position. Differentiable.

    Args:
        x: (batch, seqlen, heads, dim), or (total, heads, dim) with `cu_seqlens`.
        cos: (positions, rotary_dim / 2).
        sin: laid out as cos.
        seqlen_offsets: the position of each sequence's first row: (batch), or one for all.
        cu_seqlens: (batch + 1) offsets of packed sequences.
        max_seqlen: their longest length, against which the tables are checked.
        interleaved: pair neighbouring features, rather than the two halves.
        inplace: also store the result in x.
        conjugate: turn the other way.
    """
    _check(x, cos, sin, packed=cu_seqlens is not None)
    longest = x.shape[1] if cu_seqlens is None else max_seqlen
    if isinstance(longest, int) and not isinstance(seqlen_offsets, Tensor):
        _check_reach(cos, seqlen_offsets + longest)
    positions = _positions(x, seqlen_offsets, cu_seqlens)

    def turned(rows: Tensor) -> Tensor:
        return rotate(rows, cos, -sin if conjugate else sin, positions, interleaved)

    return update(x, lambda rows: rows.copy_(turned(rows))) if inplace else turned(x)


def update(x: Tensor, change: Callable[[Tensor], object]) -> Tensor:
    """Let `change` modify x in place, even a leaf or an unbound view, which autograd would refuse.

    The gradient flows through the tensor that is returned.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        change(x)
        return x
    changed = x.clone()
    change(changed)
    if torch.compiler.is_dynamo_compiling():
        torch.ops.flash_attn.overwrite(x, changed)
    else:
        x.data.copy_(changed.detach())
    return changed


def _overwrite(x: Tensor, values: Tensor) -> None:
    """Copy into x: as part of the graph if autograd allows that, and otherwise unseen by it."""
    try:
        x.copy_(values)
    except RuntimeError:
        x.data.copy_(values.detach())


# Dynamo can neither catch that error nor foresee it. It leaves an operator to the next tracer.
torch.library.define("flash_attn::overwrite", "(Tensor(a!) x, Tensor values) -> ()")
torch.library.impl("flash_attn::overwrite", "CompositeImplicitAutograd", _overwrite)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    each = offsets if isinstance(offsets, Tensor) and offsets.dim() else None
    if cu_seqlens is None:
        rows = torch.arange(x.shape[1], device=x.device)
        return rows + (offsets if each is None else each[:, None])
    rows = torch.arange(x.shape[0], device=x.device)
    sequence = torch.bucketize(rows, cu_seqlens[1:-1].long(), right=True)
    return rows - cu_seqlens[sequence] + (offsets if each is None else each[sequence])


def _check(x: Tensor, cos: Tensor, sin: Tensor, packed: bool) -> None:
    if x.dim() != (3 if packed else 4):
        axes = "(total, heads, dim)" if packed else "(batch, seqlen, heads, dim)"
        raise Problem(f"x must have shape {axes}, not {tuple(x.shape)}")
    if cos.dim() != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise Problem(
            f"cos and sin must both have shape (positions, at most {x.shape[-1] // 2}), "
            f"not {tuple(cos.shape)} and {tuple(sin.shape)}"
        )


def _check_reach(cos: Tensor, positions: int) -> None:
    if positions > cos.shape[0]:
        raise Problem(
            f"cos and sin cover {cos.shape[0]} positions, but {positions} are needed",
            fix="make longer tables",
        )
