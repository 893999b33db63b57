"""The one gradient rule, for eager calls and for the operators."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_attn.backends import selection
from flash_attn.core.recording import is_learnt
from flash_attn.core.request import Backprop, Request, backprop_tensors
from flash_attn.core.stacking import Stacking, View, start_alike
from flash_attn.core.torch_compat import bare_apply, below_autograd, in_deterministic_mode
from flash_attn.dispatch import execute, operators, usual_names
from flash_attn.dispatch.higher_derivatives import FirstDerivatives, refuse_tangents
from flash_attn.dispatch.missing_gradients import guard_options
from flash_attn.dispatch.repeats import Form, KnownBackward
from flash_attn.dispatch.schemas import Operator
from flash_attn.dispatch.tracing import in_any_mode, is_traced

Forward = Callable[[Request], tuple[Tensor, Tensor, Form | None]]

_Gradients = tuple[Tensor | None, ...]
_stride = Tensor.stride


def needs_gradient(request: Request) -> bool:
    """Whether autograd must record the call."""
    return torch.is_grad_enabled() and (
        request.q.requires_grad
        or request.k.requires_grad
        or request.v.requires_grad
        or (
            not (request.sinks is request.bias is request.qv is None)
            and any(map(is_learnt, (request.sinks, request.bias, request.qv)))
        )
    )


def record(
    request: Request,
    wants_lse: bool,
    stacking: Stacking | None,
    run: Forward = execute.run_forward,
) -> tuple[Tensor, Any]:
    """(out, lse) with a gradient function. `run` makes the forward pass."""
    sources: tuple[Tensor | None, ...] = (
        stacking.sources if stacking else (request.q, request.k, request.v)
    )
    if not (request.sinks is request.bias is request.qv is None):
        sources += request.sinks, request.bias, request.qv
    apply = Attention.apply if run is _run_operator else _eager_apply
    results = apply((run, request, wants_lse, stacking), *sources)
    return results if wants_lse else (results, None)


def backward(request: Request, backprop: Backprop) -> Tensor:
    """Fill the gradients and return delta, in a way that a tracer sees if there is one."""
    if _is_plain(request, backprop):
        return execute.backward(request, backprop)
    delta = None
    if not torch.compiler.is_compiling():
        refuse_tangents(backprop_tensors(backprop))
        delta = usual_names.backward(request, backprop)
    return operators.backward_into(request, backprop) if delta is None else delta


def _is_plain(request: Request, backprop: Backprop) -> bool:
    return not is_traced(request) and type(backprop.dout) is Tensor


class Attention(torch.autograd.Function):
    """Its inputs are the call, the sources of q, k and v, and if any exists: sinks, bias and qv."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Forward, Request, bool, Stacking | None], *_inputs: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        run, request, wants_lse, stacking = call
        out, lse, form = run(request)
        ctx.form = form = form or Form(request)
        # Checkpointing and offloading see only saved tensors, so ctx keeps no others.
        ctx.save_for_backward(out, lse, *form.tensors_of(request))
        ctx.stacks = None
        if stacking is not None:
            ctx.stacks = tuple([source.shape for source in stacking.sources])
            ctx.unstack = stacking.unstack
        if not wants_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> _Gradients:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller asked for `create_graph`
            with torch.no_grad():
                gradients = _gradients(ctx, saved, dout, dlse)
            # `out` leads back to every input.
            return None, *FirstDerivatives.apply(gradients, saved[0], dout, dlse)
        if dlse is not None or type(dout) is not Tensor or in_any_mode():
            return None, *_gradients(ctx, saved, dout, dlse)
        # The form fixes every shape and dtype. Hooks on saved tensors may have changed the strides.
        key = (
            selection.epoch, in_deterministic_mode(), ctx.needs_input_grad, ctx.stacks,
            dout.stride(), *map(_stride, saved),
        )  # fmt: skip
        if (known := ctx.form.backwards.get(key)) is not None:
            replay, allocators, unstack, absent = known
            out, lse, *tensors = saved
            if unstack is None:
                new_dq, new_dk, new_dv = allocators
                gradients = dq, dk, dv = new_dq(), new_dk(), new_dv()
            else:
                gradients = tuple([new() for new in allocators])
                dq, dk, dv = unstack(*gradients)
            if replay((*tensors, out, lse, dout, None, dq, dk, dv, None, None, None)):
                return None, *gradients, *absent
        return None, *_gradients(ctx, saved, dout, None, key)


_eager_apply = bare_apply(Attention)


def _gradients(
    ctx: Any,
    saved: Sequence[Tensor],
    dout: Tensor | None,
    dlse: Tensor | None,
    key: Hashable = None,
) -> _Gradients:
    """Those of the node's tensors. With a `key`, the pass is remembered if it can be."""
    form, (out, lse, *tensors) = ctx.form, saved
    dout = torch.zeros_like(out) if dout is None else dout
    request = form.with_tensors(tensors)
    qkv, given = (request.q, request.k, request.v), (*tensors[:3], out, dout)
    if form.views:
        out, dout = form.views[3].of(out), form.views[3].of(dout)
    gradients: tuple[Tensor, ...]
    if ctx.stacks is None:
        gradients = tuple(torch.empty_like(x, memory_format=torch.contiguous_format) for x in qkv)
        dq, dk, dv = gradients
    else:
        gradients = tuple(map(out.new_empty, ctx.stacks))
        dq, dk, dv = ctx.unstack(*gradients)

    extras = ctx.needs_input_grad[1 + len(gradients) :]  # of the sinks, the bias and qv
    sinks, bias, qv = request.sinks, request.bias, request.qv
    dbias = bias.new_empty(bias.shape) if bias is not None and extras and extras[1] else None
    dqv = None if qv is None else qv.new_empty(qv.shape)
    backprop = Backprop(out, lse, dout, dlse, dq, dk, dv, dbias, dqv)
    others: tuple[Any, ...] = (None,) * len(extras)
    replay = None
    if key is not None and True not in extras and qv is None and _is_plain(request, backprop):
        backprop.is_new, backprop.wants_delta = ctx.stacks is None, False
        replay = execute.run_backward(request, backprop)[1]
    else:
        delta = backward(request, backprop)
        if extras:  # autograd gives each gradient its input's dtype
            others = sinks_gradient(sinks, lse, delta) if extras[0] else None, dbias, dqv
    if form.views:
        gradients = tuple(map(View.back, form.views, gradients))
    if replay and start_alike(given, (*qkv, out, dout)):
        allocators = tuple(map(execute.allocator, gradients))
        unstack = None if ctx.stacks is None else ctx.unstack
        form.backwards[key] = KnownBackward(replay, allocators, unstack, others)
    return *gradients, *others


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key with a zero value, so its score's gradient is weight * (0 - delta)."""
    terms = (sinks.float()[:, None] - lse).exp() * delta
    terms = terms.where(lse.isfinite(), 0)  # rows outside every sequence
    return -terms.movedim(-2, 0).flatten(1).sum(1).to(sinks.dtype)


# The operators' autograd kernels. The one that `torch.library.register_autograd` would make drops
# tangents without a word.


def _run_operator(request: Request) -> tuple[Tensor, Tensor, None]:
    results = usual_names.forward(request)
    out, lse = results or below_autograd(operators.forward, *operators.flatten(request))
    return out, lse, None


def forward_kernel(*fields: Any) -> tuple[Tensor, Tensor]:
    """What the operator `forward` does above autograd."""
    refuse_tangents(fields)
    request = operators.unflatten(fields)
    guard_options(request)
    if needs_gradient(request):
        return record(request, True, None, _run_operator)
    return _run_operator(request)[:2]


def _backward_kernel(operator: Operator, *arguments: Any) -> tuple[Tensor, ...]:
    refuse_tangents(arguments)
    results = below_autograd(operator, *arguments)
    if torch.is_grad_enabled() and any(map(is_learnt, arguments)):
        results = FirstDerivatives.apply(results, *arguments)
    return results


torch.library.impl("flash_attn::forward", "Autograd", forward_kernel)
for _name, _operator in operators.backwards.items():
    torch.library.impl(f"flash_attn::{_name}", "Autograd", partial(_backward_kernel, _operator))
