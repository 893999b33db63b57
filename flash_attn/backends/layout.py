"""Which tensors GPU kernels can address: the rules of fa_tensor in the C interface."""

import torch
from torch import Tensor

ALIGNMENT = 16  # bytes
WORD = 4  # the alignment of a cache that some native kernels still read in place


class LayoutError(Exception):
    """A tensor's address, strides or head size break the rules."""


def strides_of(tensor: Tensor, alignment: int = ALIGNMENT) -> tuple[int, int, int]:
    """The batch, row and head strides, if they keep every row aligned."""
    strides = tensor.stride()
    batch, row, head, last = strides if len(strides) == 4 else (0, *strides)
    if last != 1 or (batch | row | head) & stride_mask(tensor, alignment):
        raise LayoutError
    return batch, row, head


def fits(tensor: Tensor, alignment: int = ALIGNMENT) -> bool:
    """Whether kernels can address the tensor as it is."""
    try:
        strides_of(tensor, alignment)
    except LayoutError:
        return False
    return tensor.data_ptr() % alignment == 0 and not tensor.shape[-1] & stride_mask(
        tensor, alignment
    )


def stride_mask(tensor: Tensor, alignment: int = ALIGNMENT) -> int:
    """The bits that must be zero in a stride or a head size."""
    return alignment // tensor.element_size() - 1


def broadcast_strides(tensor: Tensor, axes: int) -> tuple[int, ...]:
    """The strides with which to read a tensor that is broadcast to so many axes."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (0,) * (axes - tensor.dim()) + tuple(stride if n > 1 else 0 for n, stride in pairs)


def indexable(tensor: Tensor) -> Tensor:
    """FP8 and booleans as bytes. Triton takes those, and every torch can index them."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
