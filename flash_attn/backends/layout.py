"""Which tensors GPU kernels can address: the rules of fa_tensor in the C interface."""

from torch import Tensor

ALIGNMENT = 16  # bytes


class LayoutError(Exception):
    """A tensor's address, strides or head size break the rules."""


def strides_of(tensor: Tensor) -> tuple[int, int, int]:
    """The batch, row and head strides, if they keep every row aligned."""
    strides = tensor.stride()
    batch, row, head, last = strides if len(strides) == 4 else (0, *strides)
    if last != 1 or (batch | row | head) & stride_mask(tensor):
        raise LayoutError
    return batch, row, head


def fits(tensor: Tensor) -> bool:
    """Whether kernels can address the tensor as it is."""
    try:
        strides_of(tensor)
    except LayoutError:
        return False
    return tensor.data_ptr() % ALIGNMENT == 0


def stride_mask(tensor: Tensor) -> int:
    """The bits that must be zero in a stride or a head size."""
    return ALIGNMENT // tensor.element_size() - 1


def broadcast_strides(tensor: Tensor, axes: int) -> tuple[int, ...]:
    """The strides with which to read a tensor that is broadcast to so many axes."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (0,) * (axes - tensor.dim()) + tuple(stride if n > 1 else 0 for n, stride in pairs)
