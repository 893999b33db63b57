"""Inputs for which the kernels compute no gradient. Each gets one otherwise, or an error.

The error comes in the backward pass, so that inference works without `torch.no_grad()`.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from flash_attn.core.recording import is_learnt, needs_gradient
from flash_attn.core.request import FIELDS, Request, spelling, tensors_of
from flash_attn.dispatch import operators
from flash_attn_dist.errors import Problem

_FIELDS = ("scale", "softcap", "alibi_slopes", "q_descale", "k_descale", "v_descale")
_APPEND, _CACHE = FIELDS.index("k_new"), FIELDS.index("k")

# The ids of storages. Putting a cache into autograd's graph would keep every step's activations.
caches_with_learnt_rows: set[int] = set()


def fold_scale(request: Request) -> None:
    """Move a scale that is a tensor into q, where autograd and the compiler can follow it."""
    scale, q = request.scale, request.q
    if not isinstance(scale, Tensor) or q.dtype is torch.float8_e4m3fn:
        return
    if torch.compiler.is_compiling():
        request.scale = 1.0
    elif needs_gradient(scale):
        request.scale = scale.item() or 1.0  # the factor is exactly 1, so q is not rounded
    else:
        return
    factor = scale.reshape(()) / request.scale
    request.q = q * factor
    if request.qv is not None:
        request.qv = request.qv * factor


def guard_options(request: Request) -> None:
    """Make the backward pass raise if an option requires a gradient."""
    if not torch.is_grad_enabled():
        return
    for field in _FIELDS:
        if is_learnt(value := getattr(request, field)):
            (request.q,) = _guard((request.q.detach(),), field, (request.q, value))


def guard_append(results: tuple[Any, ...], inputs: Iterable[object]) -> Any:
    """The results of a call that appends, which no gradient can pass."""
    return _guard(results, FIELDS[_APPEND], inputs)


def note_learnt_rows(cache: Tensor) -> None:
    """Rows that require a gradient have been written to this cache."""
    storage = cache.untyped_storage()
    if id(storage) not in caches_with_learnt_rows:
        caches_with_learnt_rows.add(id(storage))
        weakref.finalize(storage, caches_with_learnt_rows.discard, id(storage))


def have_learnt_rows(*caches: Tensor) -> bool:
    return not caches_with_learnt_rows.isdisjoint(id(x.untyped_storage()) for x in caches)


def guard_cache(request: Request) -> bool:
    """Make the backward pass raise if it would leave out such rows' gradient. True if it would."""
    if not have_learnt_rows(request.k, request.v):
        return False
    (request.q,) = _guard((request.q.detach(),), FIELDS[_CACHE], tensors_of(request))
    return True


def _guard(results: tuple[Any, ...], field: str, inputs: Iterable[object]) -> Any:
    learnt = [x for x in inputs if x is not None and is_learnt(x)]
    return _NoGradient.apply(results, FIELDS.index(field), *learnt) if learnt else results


class _NoGradient(torch.autograd.Function):
    """The compiler traces a backward pass in advance, so an operator raises when it is run."""

    @staticmethod
    def forward(ctx: Any, results: tuple[Any, ...], field: int, *learnt: Tensor) -> tuple[Any, ...]:
        ctx.field, ctx.forms = field, [(x.shape, x.dtype, x.device) for x in learnt]
        ctx.set_materialize_grads(False)  # zeros would let the compiler raise in the forward pass
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * (2 + len(ctx.forms))
        never = _refuse_gradient(given[0], ctx.field)
        each = (never.to(device, dtype).expand(shape) for shape, dtype, device in ctx.forms)
        return None, None, *each


def _refuse(_gradient: Tensor, field: int) -> NoReturn:
    if field == _APPEND:
        raise Problem(
            "a call that appends to a cache has no backward pass",
            fix="train with flash_attn_func on the whole k and v, and copy them into the cache",
        )
    if field == _CACHE:
        raise Problem(
            "rows that require a gradient were appended to this cache, and none can reach them",
            fix="to treat them as constants, append them under torch.no_grad()",
        )
    name = spelling(FIELDS[field])
    raise Problem(
        f"{name} requires a gradient, which attention does not compute",
        fix=f"detach {name}; a learnt term of the scores can be passed as attn_bias",
    )


_refuse_gradient = operators.define(
    "refuse_gradient",
    "(Tensor gradient, int field) -> Tensor",
    _refuse,
    lambda gradient, _field: gradient.new_empty((), dtype=torch.float32),
)
