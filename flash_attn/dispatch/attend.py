"""Where every interface hands in its request, which then takes the cheapest route that is right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn.core.request import Request
from flash_attn.core.stacking import Stacking
from flash_attn.core.torch_compat import in_autocast
from flash_attn.dispatch import autograd, dtensor, execute, operators
from flash_attn.dispatch.tracing import is_traced

# (out, lse). An LSE that is not wanted may be None.
Results = tuple[Tensor, Any]


def attend(request: Request, wants_lse: bool = True, stacking: Stacking | None = None) -> Results:
    """Differentiable attention."""
    if in_autocast() and _autocast(request):
        stacking = None
    if request.dropout:
        _draw_rng_state(request)
    if is_traced(request):
        return _through_dispatcher(operators.forward, request)
    if autograd.needs_gradient(request):
        return autograd.record(request, wants_lse, stacking)
    return execute.run_forward(request, wants_lse)[:2]


def infer(request: Request, wants_lse: bool = True) -> Results:
    """`attend` outside autograd and autocast; the only route that may append to a cache."""
    if request.dropout:
        _draw_rng_state(request)
    if not is_traced(request):
        return execute.run_forward(request, wants_lse)[:2]
    with torch.no_grad():
        operator = operators.forward if request.k_new is None else operators.append_and_forward
        return _through_dispatcher(operator, request)


def _through_dispatcher(operator: Callable[..., Results], request: Request) -> Results:
    if dtensor.is_dtensor(request.q):
        return dtensor.run_on_shards(operator, request)
    return operator(*operators.flatten(request))


def _draw_rng_state(request: Request) -> None:
    """Drawn on the device, it follows `manual_seed` and checkpointing, and each graph replay."""
    request.rng_state = torch.randint(2**32, (2,), device=request.q.device)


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
