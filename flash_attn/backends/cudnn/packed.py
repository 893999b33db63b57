"""Packed and windowed calls, through cuDNN's frontend. A dense batch counts as a packed one.

cuDNN trusts its offsets, and gets rows that see no key wrong. So it is given only the sequences
that have as many queries as keys. Our kernels make the others, and zero the rows outside them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn.backends import record
from flash_attn.backends.cudnn import mending
from flash_attn.backends.cudnn.choice import band_of
from flash_attn.backends.cudnn.graphs import Rows, Shape, graph_for, room_for
from flash_attn.backends.cudnn.mending import addressable, calling_cudnn, compact, rows_to_mend
from flash_attn.backends.interface import Backend
from flash_attn.core.request import Backprop, Request, Sizes


class _Sequences(NamedTuple):
    """Each has a row for the queries and one for the keys, with room for the graph's sequences."""

    starts: Tensor
    lengths: Tensor
    are_square: Tensor

    def left_over(self, lse: Tensor, batch: int) -> Tensor:
        """The lengths of those that cuDNN must not have the last word on, and else 0."""
        is_sound = self.are_square & (rows_to_mend(lse[None]) == 0)
        return self.lengths.masked_fill(is_sound, 0)[:, :batch]


def _sequences(request: Request, sizes: Sizes, total: int) -> _Sequences:
    """Whatever the offsets hold, these rise and lie inside the tensors."""
    room = room_for(sizes.batch, total)[0]
    if request.cu_seqlens_q is None or request.cu_seqlens_k is None:
        given = (torch.arange(room + 1, device=request.q.device) * sizes.q_rows).expand(2, -1)
    else:
        given = torch.stack((request.cu_seqlens_q, request.cu_seqlens_k)).long()
        given = pad(given, (0, room - sizes.batch)).cummax(1).values
    starts = given.clamp(0, total)
    lengths = starts.diff().int()
    return _Sequences(starts, lengths, lengths[0] == lengths[1])


def _run(request: Request, sizes: Sizes, sequences: _Sequences, tensors: dict[str, Tensor]) -> None:
    q = tensors["q"]
    layouts = tuple((name, Rows(x.size(1), x.size(2), x.stride(0))) for name, x in tensors.items())
    room, band = room_for(sizes.batch, len(q)), band_of(request, sizes)
    shape = Shape("dq" in tensors, q.get_device(), q.dtype, *room, band, layouts)
    lengths = sequences.lengths[0] * sequences.are_square
    with calling_cudnn(), torch.cuda.device_of(q):
        graph_for(shape).run(tensors, sequences.starts, lengths, sizes.scale)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3)


def forward(
    native: Backend, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
) -> None:
    tensors = {name: addressable(_rows(getattr(request, name))) for name in "qkv"}
    sequences = _sequences(request, sizes, len(tensors["q"]))
    by_row = out.new_zeros((*out.shape[:-1], 1), dtype=torch.float32)
    _run(request, sizes, sequences, tensors | {"out": _rows(out), "lse": _rows(by_row)})
    record.note(record.Kernel("cudnn", "forward", "cudnn_packed_forward"))
    by_head = by_row[..., 0].mT
    lse = by_head.contiguous() if lse is None else lse.copy_(by_head)
    rows = sequences.left_over(by_row, sizes.batch)[0]
    mending.mend_forward(native, request, sizes, rows, out, lse)


def backward(
    native: Backend, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
) -> None:
    if backprop.wants_delta:
        mending.find_delta(native, request, sizes, backprop, delta)
    with torch.no_grad():
        by_row = backprop.lse.mT.clone(memory_format=torch.contiguous_format)[..., None]
        inputs = {name: getattr(request, name) for name in "qkv"}
        inputs |= {"out": backprop.out, "dout": backprop.dout, "lse": by_row}
        targets = {"dq": backprop.dq, "dk": backprop.dk, "dv": backprop.dv}
        # cuDNN's workspace follows the inputs' strides, so each gradient is laid out as its input.
        tensors = {name: compact(x) for name, x in (inputs | targets).items()}
        sequences = _sequences(request, sizes, len(_rows(by_row)))
        _run(request, sizes, sequences, {name: _rows(x) for name, x in tensors.items()})
        for name, target in targets.items():
            if tensors[name] is not target:
                target.copy_(tensors[name])
        # The LSE of a row that sees no key is infinite.
        rows, keys = sequences.left_over(by_row.nan_to_num(0, 0, 0), sizes.batch)
    record.note(record.Kernel("cudnn", "backward", "cudnn_packed_backward"))
    mending.mend_backward(native, request, sizes, (rows, keys), backprop, delta)
