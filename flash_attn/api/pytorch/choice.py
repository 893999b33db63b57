"""Whether a call in PyTorch's layout goes to our kernels or to PyTorch's."""

import enum
import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from flash_attn.backends import selection
from flash_attn.backends.native import loader
from flash_attn.core.checks import MAX_HEAD_DIM
from flash_attn.core.torch_compat import (
    ORDINARY_TYPES,
    TORCH_RELEASE,
    in_transform,
    pytorch_choice,
)
from flash_attn.dispatch.dtensor import is_dtensor
from flash_attn_dist.device_code import FIRST_PORTABLE_SM
from flash_attn_dist.errors import Problem

_HALVES = (torch.bfloat16, torch.float16)


def is_served(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """Whether our kernels can make the call, and mean by it what PyTorch does."""
    if not (type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor)):
        tensors = (q, k, v) if mask is None else (q, k, v, mask)
        if not all(type(tensor) in ORDINARY_TYPES or is_dtensor(tensor) for tensor in tensors):
            return False
    if q.is_nested or k.is_nested or dropout == 1 or in_transform():
        return False
    if not (q.dtype in _HALVES if q.is_cuda else q.is_cpu and q.dtype is not torch.float64):
        return False
    if q.ndim and v.ndim:  # else the checks name the fault
        return 0 < q.shape[-1] <= MAX_HEAD_DIM and 0 < v.shape[-1] <= MAX_HEAD_DIM
    return True


class Standing(enum.Enum):
    """How our kernels compare with PyTorch's on a device."""

    CHOSEN = enum.auto()  # the user has named a backend
    FASTER = enum.auto()
    UNPROVEN = enum.auto()  # faster than PyTorch's unfused attention, if no more
    BEHIND = enum.auto()


def standing_on(device: torch.device) -> Standing:
    return _standing(device, selection.epoch)


@cache
def _standing(device: torch.device, _epoch: object) -> Standing:
    backend = selection.requested_backend()
    if device.type != "cuda":
        return Standing.CHOSEN if backend == "reference" else Standing.BEHIND
    if backend != "auto":
        return Standing.CHOSEN
    if selection.prefers_triton():
        return Standing.UNPROVEN
    sm = loader.gpu_of(device).sm
    if sm < FIRST_PORTABLE_SM:
        return Standing.BEHIND
    try:
        loader.library_for(device)
    except Problem as missing:
        warnings.warn(f"PyTorch keeps its own attention: {missing}", RuntimeWarning, stacklevel=2)
        return Standing.BEHIND
    if sm // 10 in (10, 11):  # cuDNN uses the new tensor cores of these, and our kernels do not
        return Standing.UNPROVEN
    return Standing.FASTER


def is_faster(
    standing: Standing, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float
) -> bool:
    """Whether our kernels are at least as fast as PyTorch's on a call that they serve."""
    if standing is Standing.CHOSEN or standing is Standing.BEHIND:
        return standing is Standing.CHOSEN
    if q.ndim != 4 or k.ndim != 4:  # PyTorch's fused kernels take no others
        return True
    # Wider heads with a mask get the general kernels.
    if standing is Standing.FASTER and (mask is None or max(q.shape[3], v.shape[3]) <= 256):
        return True
    return _pytorch_has_no_kernel(q, k, v, mask, dropout)


def _pytorch_has_no_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float
) -> bool:
    """It then keeps every score in memory."""
    if torch.compiler.is_dynamo_compiling() or is_dtensor(q):
        return False
    is_grouped = q.shape[1] != k.shape[1] and TORCH_RELEASE >= (2, 5)
    grouped = {"enable_gqa": True} if is_grouped else {}
    return pytorch_choice(q, k, v, mask, dropout, **grouped) == SDPBackend.MATH.value
