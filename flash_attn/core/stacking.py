"""q, k and v as views of the caller's tensors, whose gradients need no further autograd node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from flash_attn_dist.errors import Problem


class Stacking(NamedTuple):
    """The caller's tensors, and how to take q, k and v from them.

    The backward pass takes the same views of each source's gradient and fills them in place.
    """

    sources: tuple[Tensor, ...]
    unstack: Callable[..., Sequence[Tensor]]


class View(NamedTuple):
    """How a request's tensor comes from the caller's, which has four axes."""

    given: tuple[int, ...]  # the caller's shape
    transposes: bool  # first swap the heads with the rows
    shape: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        """A copy if the strides allow no view."""
        return (tensor.transpose(1, 2) if self.transposes else tensor).reshape(self.shape)

    def back(self, result: Tensor) -> Tensor:
        """A contiguous result in the caller's shape."""
        if not self.transposes:
            return result.view(self.given)
        batch, heads, rows, dim = self.given
        return result.view(batch, rows, heads, dim).transpose(1, 2)


def start_alike(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether each starts where its counterpart does, as a view would and a copy would not."""
    return [x.data_ptr() for x in tensors] == [x.data_ptr() for x in others]


def stacked_kv(q: Tensor, kv: Tensor) -> tuple[Sequence[Tensor], Stacking]:
    """The views of kv as (..., 2, heads, dim)."""
    _check_stack("kv", kv, 2)
    return _unstack_kv(q, kv), Stacking((q, kv), _unstack_kv)


def stacked_qkv(qkv: Tensor, num_heads_q: int | None = None) -> tuple[Sequence[Tensor], Stacking]:
    """The views of (..., 3, heads, dim), or of (batch, seqlen, num_heads_q + 2 * kv_heads, dim)."""
    if num_heads_q is None or qkv.dim() != 4:
        _check_stack("qkv", qkv, 3)
        return _unstack_qkv(qkv), Stacking((qkv,), _unstack_qkv)
    kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
    if odd or kv_heads <= 0:
        raise Problem(
            f"qkv has {qkv.shape[2]} heads, which is not num_heads_q={num_heads_q} "
            "and then equally many for k and for v"
        )
    unstack = partial(_split_heads, num_heads_q, kv_heads)
    return unstack(qkv), Stacking((qkv,), unstack)


def _unstack_kv(q: Tensor, kv: Tensor) -> Sequence[Tensor]:
    return q, kv.select(-3, 0), kv.select(-3, 1)


def _unstack_qkv(qkv: Tensor) -> Sequence[Tensor]:
    return qkv.select(-3, 0), qkv.select(-3, 1), qkv.select(-3, 2)


def _split_heads(heads: int, kv_heads: int, qkv: Tensor) -> Sequence[Tensor]:
    return qkv[:, :, :heads], qkv[:, :, heads:-kv_heads], qkv[:, :, -kv_heads:]


def _check_stack(name: str, tensor: Tensor, count: int) -> None:
    if tensor.dim() < 4 or tensor.shape[-3] != count:
        raise Problem(
            f"{name} must have shape (..., {count}, heads, dim), not {tuple(tensor.shape)}"
        )
