"""Which tensors GPU kernels can address: the rules of fa_tensor in the C interface."""

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes
ROTARY_DTYPES = (torch.float16, torch.bfloat16)


class LayoutError(Exception):
    """A tensor's address, strides or head size break the rules."""


def describe(tensor: Tensor, mask: int) -> tuple[int, int, int, int]:
    """fa_tensor. `mask` is the number of elements in 16 bytes, less one."""
    strides, address = tensor.stride(), tensor.data_ptr()
    batch, row, head, last = strides if len(strides) == 4 else (0, *strides)
    if last != 1 or address % ALIGNMENT or (batch | row | head) & mask:
        raise LayoutError
    return address, batch, row, head


def fits(tensor: Tensor, mask: int) -> bool:
    """Whether the tensor can be described."""
    try:
        describe(tensor, mask)
    except LayoutError:
        return False
    return True


def stride_mask(tensor: Tensor) -> int:
    """The `mask` with which to describe this tensor."""
    return ALIGNMENT // tensor.element_size() - 1
