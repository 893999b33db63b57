"""Where every interface hands in its request, which then takes the cheapest route that is right."""

from typing import Any

import torch
from torch import Tensor

from flash_attn.core.packing import Packing, separate
from flash_attn.core.request import Request
from flash_attn.dispatch import execute, operators
from flash_attn.dispatch.autograd import Attention
from flash_attn.dispatch.tracing import is_traced

_any_autocast = torch._C._is_any_autocast_enabled


def attend(request: Request, wants_lse: bool = True, packing: Packing | None = None) -> Any:
    """Differentiable attention. Returns (out, lse); an LSE that is not wanted may be None."""
    if _any_autocast() and _autocast(request):
        packing = None
    if request.dropout:
        _draw_rng_state(request)
    if is_traced(request):
        return operators.forward(*operators.flatten(request))
    q, k, v, sinks = request.q, request.k, request.v, request.sinks
    if torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or _is_learnt(sinks)
    ):
        packing = packing or separate(q, k, v)
        return Attention.apply(request, packing, sinks, *packing.sources)
    return execute.forward(request, wants_lse)


def infer(request: Request, wants_lse: bool = True) -> Any:
    """`attend` outside autograd and autocast; the only route that may append to a cache."""
    if request.dropout:
        _draw_rng_state(request)
    with torch.no_grad():
        if is_traced(request):
            appends = request.k_new is not None
            operator = operators.append_and_forward if appends else operators.forward
            return operator(*operators.flatten(request))
        return execute.forward(request, wants_lse)


def _draw_rng_state(request: Request) -> None:
    """Drawn on the device, it follows `manual_seed` and checkpointing, and each graph replay."""
    request.rng_state = torch.randint(2**32, (2,), device=request.q.device)


def _is_learnt(sinks: Tensor | None) -> bool:
    return isinstance(sinks, Tensor) and sinks.requires_grad


def _autocast(request: Request) -> bool:
    """Cast the fp32 ones of q, k and v to the others' dtype, or else to autocast's. True if any."""
    device = request.q.device.type
    tensors = (request.q, request.k, request.v)
    narrow = [tensor.dtype for tensor in tensors if tensor.dtype != torch.float32]
    if len(narrow) == len(tensors) or device == "meta" or not torch.is_autocast_enabled(device):
        return False
    dtype = narrow[0] if narrow else torch.get_autocast_dtype(device)
    request.q, request.k, request.v = (
        tensor.to(dtype) if tensor.dtype == torch.float32 else tensor for tensor in tensors
    )
    return True
