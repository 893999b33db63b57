"""The one gradient rule, for eager calls and for the operators.

Only first derivatives in reverse mode exist. Any other raises an error, and is never left out.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn.core.packing import Packing
from flash_attn.core.request import (
    FIELDS,
    OPTION_FIELDS,
    TENSOR_FIELDS,
    Backprop,
    Request,
    options_of,
    tensors_of,
)
from flash_attn.core.torch_compat import below_autograd, in_forward_ad
from flash_attn.dispatch import execute, operators
from flash_attn.dispatch.tracing import is_traced
from flash_attn_dist.errors import Problem

_Forward = Callable[[Request], Sequence[Any]]

_in_field_order = itemgetter(*map((TENSOR_FIELDS + OPTION_FIELDS).index, FIELDS))
_OTHER_DERIVATIVES = (
    "for this call, use torch.nn.functional.scaled_dot_product_attention "
    "inside `with sdpa_kernel(SDPBackend.MATH)`"
)


def needs_gradient(request: Request) -> bool:
    """Whether autograd must record the call."""
    return torch.is_grad_enabled() and (
        request.q.requires_grad
        or request.k.requires_grad
        or request.v.requires_grad
        or _is_learnt(request.sinks)
    )


def record(
    request: Request, packing: Packing | None, run: _Forward = execute.forward
) -> tuple[Tensor, Tensor]:
    """(out, lse) with a gradient function. `run` makes the forward pass."""
    if _is_learnt(request.alibi_slopes) or _is_learnt(request.scale):
        warnings.warn(
            "flash-attn gives alibi_slopes and softmax_scale no gradient, but one requires it. "
            "To learn a scale, multiply q by it; to silence this, detach the tensor.",
            stacklevel=2,
        )
    sources = (request.q, request.k, request.v) if packing is None else packing.sources
    results: tuple[Tensor, Tensor] = _Attention.apply(
        (run, request, packing), request.sinks, *sources
    )
    return results


def backward(request: Request, backprop: Backprop) -> Tensor:
    """Fill dq, dk and dv and return delta, in a way that a tracer sees if there is one."""
    run = operators.backward_into if is_traced(request) else execute.backward
    return run(request, backprop)


def _is_learnt(value: object) -> bool:
    return value is not None and isinstance(value, Tensor) and value.requires_grad


class _Attention(torch.autograd.Function):
    """The tensors that have gradients follow the call, so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[_Forward, Request, Packing | None],
        sinks: Tensor | None,
        *sources: Tensor,
    ) -> tuple[Tensor, Tensor]:
        run, request, packing = call
        out, lse = run(request)
        request.sinks = sinks  # the checks convert them, but their gradient has the caller's dtype
        # Checkpointing and offloading see only saved tensors, so ctx keeps no others.
        ctx.save_for_backward(out, lse, *tensors_of(request))
        ctx.options = options_of(request)
        ctx.packing = packing and ([source.shape for source in sources], packing.unpack)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, *_gradients(ctx, saved, dout, dlse)
        with torch.no_grad():  # the caller asked for `create_graph`
            gradients = _gradients(ctx, saved, dout, dlse)
        # `out` leads back to every input.
        return None, *_FirstDerivatives.apply(gradients, saved[0], dout, dlse)


def _gradients(
    ctx: Any, saved: Sequence[Any], dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Those of the sinks and of the sources."""
    out, lse = saved[:2]
    request = Request(*_in_field_order(saved[2:] + ctx.options))
    sinks = request.sinks
    if ctx.packing is None:
        gradients = views = [
            torch.empty_like(tensor, memory_format=torch.contiguous_format)
            for tensor in (request.q, request.k, request.v)
        ]
    else:
        shapes, unpack = ctx.packing
        gradients = [request.q.new_empty(shape) for shape in shapes]
        views = unpack(*gradients)
    dout = torch.zeros_like(out) if dout is None else dout
    delta = backward(request, Backprop(out, lse, dout, dlse, *views))
    return None if sinks is None else sinks_gradient(sinks, lse, delta), *gradients


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key with a zero value, so its score's gradient is weight * (0 - delta)."""
    terms = (sinks.float()[:, None] - lse).exp() * delta
    terms = terms.where(lse.isfinite(), 0)  # rows outside every sequence
    return -terms.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)


class _FirstDerivatives(torch.autograd.Function):
    """Ties gradients to what they depend on, so that differentiating them raises an error.

    `once_differentiable` makes no such tie, and `torch.autograd.grad` then skips its error.
    """

    @staticmethod
    def forward(
        ctx: Any, gradients: tuple[Tensor | None, ...], *_inputs: Any
    ) -> tuple[Tensor | None, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise Problem(
            "flash attention has no second derivative, so autograd cannot differentiate twice",
            "Gradient penalties and Hessian-vector products need one.",
            fix=_OTHER_DERIVATIVES,
        )


def _refuse_tangents(arguments: Iterable[Any]) -> None:
    if in_forward_ad() and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    ):
        raise Problem(
            "flash attention has no forward-mode derivative",
            "torch.func.jvp, jacfwd and dual tensors need one.",
            fix=_OTHER_DERIVATIVES,
        )


# The operators' autograd kernels. The one that `torch.library.register_autograd` would make drops
# tangents without a word.


def _run_operator(request: Request) -> tuple[Tensor, ...]:
    return below_autograd(operators.forward, *operators.flatten(request))


def _forward_kernel(*fields: Any) -> tuple[Tensor, ...]:
    _refuse_tangents(fields)
    request = Request(*fields)
    if needs_gradient(request):
        return record(request, None, _run_operator)
    return _run_operator(request)


def _append_kernel(*fields: Any) -> tuple[Tensor, ...]:
    _refuse_tangents(fields)
    return below_autograd(operators.append_and_forward, *fields)


def _backward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    _refuse_tangents(arguments)
    results = below_autograd(operators.backward, *arguments)
    if torch.is_grad_enabled() and any(map(_is_learnt, arguments)):
        results = _FirstDerivatives.apply(results, *arguments)
    return results


torch.library.impl("flash_attn::forward", "Autograd", _forward_kernel)
torch.library.impl("flash_attn::append_and_forward", "Autograd", _append_kernel)
torch.library.impl("flash_attn::backward", "Autograd", _backward_kernel)
