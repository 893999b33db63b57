"""Whether a call must go through PyTorch's dispatcher, which costs more than a small launch."""

import torch
from torch import Tensor

from flash_attn.core.optional_tensors import tensor_field
from flash_attn.core.request import Request
from flash_attn.core.torch_compat import in_dispatch_mode, in_forward_ad, in_functorch, in_jit_trace

_is_compiling = torch.compiler.is_dynamo_compiling


def is_traced(request: Request) -> bool:
    """True under the compiler, a mode, a transform or forward AD, and for subclasses and meta."""
    if type(request.q) is type(request.k) is type(request.v) is Tensor:
        return in_any_mode() or request.q.is_meta
    for field in "qkv":
        tensor_field(request, field)
    return True


def in_any_mode() -> bool:
    """The part of that test which needs no tensors."""
    return bool(
        _is_compiling() or in_dispatch_mode() or in_functorch() or in_jit_trace() or in_forward_ad()
    )
