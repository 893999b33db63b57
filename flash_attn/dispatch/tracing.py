"""Whether a call must go through PyTorch's dispatcher, which costs more than a small launch."""

import torch
from torch import Tensor

from flash_attn.core.optional_tensors import tensor_field
from flash_attn.core.request import Request

_is_compiling = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_functorch = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing


def is_traced(request: Request) -> bool:
    """True under the compiler, a dispatch mode or a transform, and for subclasses and meta."""
    if _is_compiling():
        return True
    if not (type(request.q) is type(request.k) is type(request.v) is Tensor):
        for field in "qkv":
            tensor_field(request, field)
        return True
    return bool(_dispatch_modes() or _in_functorch() or _in_jit_trace() or request.q.is_meta)
