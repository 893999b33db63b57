"""The one gradient rule, attached both to an eager function and to the forward operator."""

import copy
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flash_attn.core.packing import Packing, separate
from flash_attn.core.request import FIELDS, OPTION_FIELDS, TENSOR_FIELDS, Backprop, Request
from flash_attn.dispatch import execute, operators
from flash_attn.dispatch.tracing import is_traced

_tensors_of, _options_of = attrgetter(*TENSOR_FIELDS), attrgetter(*OPTION_FIELDS)
_in_field_order = itemgetter(*map((TENSOR_FIELDS + OPTION_FIELDS).index, FIELDS))


def backward(request: Request, backprop: Backprop) -> Tensor:
    """Fill dq, dk and dv and return delta, in a way that a tracer sees if there is one."""
    run = operators.backward if is_traced(request) else execute.backward
    return run(request, backprop)


def _save(ctx: Any, request: Request, packing: Packing, out: Tensor, lse: Tensor) -> None:
    # Checkpointing and offloading see only what is saved this way, so ctx keeps no other tensor.
    ctx.save_for_backward(out, lse, *_tensors_of(request))
    ctx.options = _options_of(request)
    ctx.shapes, ctx.unpack = [source.shape for source in packing.sources], packing.unpack
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, list[Tensor]]:
    """The gradients of the sinks and of the packing's sources."""
    out, lse, *tensors = ctx.saved_tensors
    request = Request(*_in_field_order((*tensors, *ctx.options)))
    sinks = request.sinks
    gradients = [request.q.new_empty(shape) for shape in ctx.shapes]
    dout = torch.zeros_like(out) if dout is None else dout
    delta = backward(request, Backprop(out, lse, dout, dlse, *ctx.unpack(*gradients)))
    return None if sinks is None else _sinks_gradient(sinks, lse, delta), gradients


def _sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key with a zero value, so its score's gradient is weight * (0 - delta)."""
    terms = (sinks.float()[:, None] - lse).exp() * delta
    terms = terms.where(lse.isfinite(), 0)  # rows outside every sequence
    return -terms.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)


class Attention(torch.autograd.Function):
    """Eager attention with gradients. The tensors follow the request so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, request: Request, packing: Packing, _sinks: Tensor | None, *_sources: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The checks convert the sinks, whose gradient must have the caller's dtype.
        out, lse = execute.forward(request if request.sinks is None else copy.copy(request))
        assert lse is not None
        _save(ctx, request, packing, out, lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        dsinks, gradients = _gradients(ctx, dout, dlse)
        return None, None, dsinks, *gradients


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, Request(*inputs), separate(*inputs[:3]), *output)


@once_differentiable
def _operator_backward(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    dsinks, (dq, dk, dv) = _gradients(ctx, dout, dlse)
    gradients = {"q": dq, "k": dk, "v": dv, "sinks": dsinks}
    return tuple(gradients.get(name) for name in FIELDS)


torch.library.register_autograd(
    "flash_attn::forward", _operator_backward, setup_context=_setup_operator
)
