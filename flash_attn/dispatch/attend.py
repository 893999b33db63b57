"""Where every interface hands in its request, which then takes the cheapest route that is right."""

from typing import Any

import torch
from torch import Tensor

from flash_attn.core.request import Request
from flash_attn.core.stacking import Stacking
from flash_attn.core.torch_compat import in_autocast
from flash_attn.dispatch import append, autograd, dtensor, execute, operators
from flash_attn.dispatch.missing_gradients import (
    caches_with_learnt_rows,
    fold_scale,
    guard_cache,
    guard_options,
)
from flash_attn.dispatch.tracing import is_traced

# (out, lse). An LSE that is not wanted may be None.
Results = tuple[Tensor, Any]


def attend(request: Request, wants_lse: bool = True, stacking: Stacking | None = None) -> Results:
    """Differentiable attention."""
    if in_autocast() and _autocast(request):
        stacking = None
    return infer(request, wants_lse, stacking)


def infer(request: Request, wants_lse: bool = True, stacking: Stacking | None = None) -> Results:
    """`attend` outside autocast. If it appends to a cache, its backward pass raises an error."""
    if request.dropout and request.rng_state is None:
        request.rng_state = draw_rng_state(request.q)
    if type(request.softcap) is not float or not (
        (request.scale is None or type(request.scale) is float)
        and request.alibi_slopes is request.q_descale is request.k_descale is None
        and request.v_descale is None
    ):
        stacking = _follow_options(request, stacking)
    if is_traced(request):
        return _through_dispatcher(request)
    if request.k_new is not None:
        return append.run(request, wants_lse)
    if autograd.needs_gradient(request):
        if caches_with_learnt_rows and guard_cache(request):
            stacking = None
        return autograd.record(request, wants_lse, stacking)
    return execute.run_forward(request, wants_lse)[:2]


def _follow_options(request: Request, stacking: Stacking | None) -> Stacking | None:
    """Options may be tensors that require a gradient. A changed q is no part of a stack."""
    q = request.q
    fold_scale(request)
    if not torch.compiler.is_compiling():  # there the operator does it
        guard_options(request)
    return stacking if request.q is q else None


def _through_dispatcher(request: Request) -> Results:
    operator = operators.forward
    if request.k_new is not None:
        operator = append.append_and_forward
    elif not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        operator = autograd.forward_kernel  # which the dispatcher would skip
    if dtensor.is_dtensor(request.q):
        return dtensor.run_on_shards(operator, request)
    results: Results = operator(*operators.flatten(request))
    return results


def draw_rng_state(q: Tensor) -> Tensor:
    """Drawn on the device, it follows `manual_seed` and checkpointing, and each graph replay."""
    return torch.randint(2**32, (2,), device=q.device)


def _autocast(request: Request) -> bool:
    """Cast the fp32 ones of q, k and v to the others' dtype, or else to autocast's. True if any."""
    device = request.q.device.type
    tensors = (request.q, request.k, request.v)
    narrow = [tensor.dtype for tensor in tensors if tensor.dtype != torch.float32]
    if len(narrow) == len(tensors) or device == "meta" or not torch.is_autocast_enabled(device):
        return False
    narrow = [dtype for dtype in narrow if dtype != torch.float8_e4m3fn]
    dtype = narrow[0] if narrow else torch.get_autocast_dtype(device)
    request.q, request.k, request.v = (
        tensor.to(dtype) if tensor.dtype == torch.float32 else tensor for tensor in tensors
    )
    if isinstance(request.qv, Tensor) and request.qv.dtype == torch.float32:
        request.qv = request.qv.to(dtype)
    return True
