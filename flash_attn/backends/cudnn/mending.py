"""What both ways to cuDNN share: our kernels follow each pass, and mend what it may have got wrong.

cuDNN fuses the scale into the exponent, where huge scores can overflow. Only the GPU knows of
those. It finds them in the LSE, and gives our kernels a length of 0 for every other sequence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from flash_attn.backends import record
from flash_attn.backends.interface import Backend, Replay
from flash_attn.backends.layout import ALIGNMENT
from flash_attn.core.request import Backprop, Request, Sizes

_HUGE = 2.0**15  # rounding a smaller maximum changes a weight by less than 16 bits do
_PIECE = 256  # PyTorch reduces a row in one block, and takes 16 µs for one of 65,536 values


class Refused(Exception):
    """cuDNN cannot make the pass."""


@contextmanager
def calling_cudnn() -> Iterator[None]:
    """Its errors have many types: those of the loader, the frontend, its compiler and PyTorch."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise Refused(str(error).strip().partition("\n")[0] or type(error).__name__) from error


def rows_to_mend(lse: Tensor) -> Tensor:
    """Along the first axis: 0, or more than any length, as the bits of a huge float or NaN are."""
    rows = lse.flatten(1)
    length = rows.shape[1]
    pieces = rows.unfold(1, min(length, _PIECE + length % _PIECE), _PIECE)  # they may overlap
    largest = vector_norm(vector_norm(pieces, torch.inf, dim=2), torch.inf, dim=1)
    return torch.nn.functional.hardshrink(largest, _HUGE).view(torch.int32)


def mend_forward(
    native: Backend, request: Request, sizes: Sizes, rows: Tensor, out: Tensor, lse: Tensor
) -> Replay | None:
    """Computes so many rows of each sequence again. Invariance spares the plan for split keys."""
    with record.unrecorded():
        return native.forward(replace(request, seqused_q=rows, splits=1), sizes, out, lse)


def mend_backward(
    native: Backend,
    request: Request,
    sizes: Sizes,
    used: tuple[Tensor | None, Tensor],
    backprop: Backprop,
    delta: Tensor,
) -> Replay | None:
    """The same for so many queries and keys. A deterministic pass has no sum of dQ to clear."""
    part = replace(request, seqused_q=used[0], seqused_k=used[1], deterministic=True)
    with record.unrecorded():
        return native.backward(part, sizes, backprop, delta)


def find_delta(
    native: Backend, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
) -> Replay | None:
    """cuDNN keeps its own. A pass without keys makes it, and must come first, as it zeroes dq."""
    no_keys = delta.new_zeros(sizes.batch, dtype=torch.int32)
    return mend_backward(native, request, sizes, (None, no_keys), backprop, delta)


def compact(tensor: Tensor) -> Tensor:
    """Contiguous and aligned. It is copied only if it is not."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def addressable(tensor: Tensor) -> Tensor:
    """The same, but rows and sequences may lie further apart, as those of a stacked qkv do."""
    least = 1
    for axis in reversed(range(tensor.dim())):
        extent, stride = tensor.shape[axis], tensor.stride(axis)
        if extent == 1:
            continue
        is_inner = axis >= tensor.dim() - 2
        if stride != least if is_inner else stride < least or stride * 2 % ALIGNMENT:
            return compact(tensor)
        least = extent * stride
    return tensor if tensor.data_ptr() % ALIGNMENT == 0 else compact(tensor)
