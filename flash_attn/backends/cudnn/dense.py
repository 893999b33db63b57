"""Dense calls, through PyTorch's operator.

It allocates its own results, laid out as its inputs. A copy would cost a tenth of the pass, so the
caller's new tensors get that memory instead. It keeps a plan for the shapes and strides of q, k and
v alone. So every other tensor is always contiguous, as it is in PyTorch's own calls with such a q.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import is_
from typing import Any

import torch
from torch import Tensor

from flash_attn.backends import record
from flash_attn.backends.cudnn import mending
from flash_attn.backends.cudnn.choice import band_of
from flash_attn.backends.cudnn.mending import addressable, calling_cudnn, compact, rows_to_mend
from flash_attn.backends.interface import Backend, Replay
from flash_attn.backends.layout import ALIGNMENT
from flash_attn.core import torch_compat
from flash_attn.core.request import Backprop, Operands, Request, Sizes

_FORWARD = record.Kernel("cudnn", "forward", "cudnn_dense_forward")
_BACKWARD = record.Kernel("cudnn", "backward", "cudnn_dense_backward")
_Layout = tuple[tuple[int, ...], tuple[int, ...]]


def _heads_first(tensor: Tensor) -> _Layout:
    """Of an addressable tensor. An axis of extent 1 gets the usual stride, whatever it had."""
    batch, rows, heads, dim = tensor.shape
    row = tensor.stride(1)
    return (batch, heads, rows, dim), (tensor.stride(0) if batch > 1 else rows * row, dim, row, 1)


def _take(target: Tensor, result: Tensor) -> None:
    """Both fill their memory, in the order of a contiguous `result`."""
    memory = result.contiguous()
    target.set_(memory.untyped_storage(), memory.storage_offset(), target.shape, target.stride())


def forward(
    native: Backend, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
) -> Replay | None:
    given = request.q, request.k, request.v
    qkv = [addressable(tensor) for tensor in given]
    layouts = [_heads_first(tensor) for tensor in qkv]
    is_causal, scale = band_of(request, sizes)[1] == 0, sizes.scale

    def attend(inputs: list[Tensor], out: Tensor, lse: Tensor | None) -> Tensor:
        """Only the addresses of the inputs count. Returns the LSE."""
        with torch.no_grad():
            q, k, v = (x.as_strided(*layout) for x, layout in zip(inputs, layouts, strict=True))
            result, own_lse = torch_compat.cudnn_forward(q, k, v, is_causal, scale)
        _take(out, result.transpose(1, 2))
        if lse is not None:
            _take(lse, own_lse)
        record.note(_FORWARD)
        return own_lse.contiguous() if lse is None else lse

    with calling_cudnn():
        lse = attend(qkv, out, lse)
    mend = mending.mend_forward(native, request, sizes, rows_to_mend(lse), out, lse)
    if mend is None or not all(map(is_, qkv, given)):
        return None

    def replay(operands: Operands) -> bool:
        q, k, v, out, lse = operands
        assert not (q is None or k is None or v is None or out is None)
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT:
            return False
        lse = attend([q, k, v], out, lse)
        with record.unrecorded():
            return mend((q, k, v, rows_to_mend(lse), out, lse))

    return replay


def backward(
    native: Backend, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
) -> Replay | None:
    wants_delta, deliver = backprop.wants_delta, _take if backprop.is_new else Tensor.copy_
    find_delta = (
        mending.find_delta(native, request, sizes, backprop, delta) if wants_delta else None
    )
    given = request.q, request.k, request.v, backprop.out, backprop.dout, backprop.lse
    inputs = [*map(addressable, given[:3]), *map(compact, given[3:])]
    layouts = [_heads_first(tensor) for tensor in inputs[:5]]
    is_causal, scale = band_of(request, sizes)[1] == 0, sizes.scale

    def differentiate(inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        """Only the addresses of the inputs count. Returns the rows to mend."""
        with torch.no_grad():
            q, k, v, out, dout = (x.as_strided(*y) for x, y in zip(inputs, layouts, strict=False))
            results = torch_compat.cudnn_backward(dout, q, k, v, out, inputs[5], is_causal, scale)
            for target, result in zip(targets, results, strict=True):
                deliver(target, result.transpose(1, 2))
            rows = rows_to_mend(inputs[5])
        record.note(_BACKWARD)
        return rows

    with calling_cudnn():
        rows = differentiate(inputs, (backprop.dq, backprop.dk, backprop.dv))
    # Both diagonals are the same in these calls, and a length past the end does not move this one.
    from_top = replace(request, top_left=True)
    mend = mending.mend_backward(native, from_top, sizes, (rows, rows), backprop, delta)
    if mend is None or not all(map(is_, inputs, given)):
        return None

    def replay(operands: Any) -> bool:
        q, k, v, *others = operands
        out, lse, dout, _, *targets = others[:7]
        inputs = q, k, v, out, dout, lse
        if any(x.data_ptr() % ALIGNMENT for x in (*inputs, *targets)):
            return False
        if find_delta:
            with record.unrecorded():
                find_delta((q, k, v, lse.new_zeros(sizes.batch, dtype=torch.int32), *others))
        rows = differentiate(inputs, targets)
        with record.unrecorded():
            return mend((q, k, v, rows, rows, *others))

    return None if wants_delta and find_delta is None else replay
