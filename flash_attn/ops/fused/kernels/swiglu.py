"""SwiGLU and its gradient, on tensors of one shape that may be slices of a wider one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash_attn.ops.fused.kernels.tiles import power_of_two, tiles

_TILE, _WARPS = 1024, 4  # one 16-byte access for each thread and bf16 tensor


def forward(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y."""
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _launch(x, y, None, out, None)
    return out


def backward(x: Tensor, y: Tensor, dout: Tensor) -> tuple[Tensor, Tensor]:
    """dx and dy."""
    dx = torch.empty_like(x, memory_format=torch.contiguous_format)
    dy = torch.empty_like(y, memory_format=torch.contiguous_format)
    _launch(x, y, dout.contiguous(), dx, dy)
    return dx, dy


def _launch(x: Tensor, y: Tensor, dout: Tensor | None, out: Tensor, dy: Tensor | None) -> None:
    if x.is_contiguous() and y.is_contiguous():
        rows, width, strides = 1, x.numel(), (0, 0, 1, 1)
    else:
        x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
        rows, width = x.shape
        strides = x.stride(0), y.stride(0), x.stride(1), y.stride(1)
    tile_width = _TILE if rows == 1 else min(power_of_two(width), _TILE)
    tile_rows = _TILE // tile_width
    with torch.cuda.device_of(x):
        _swiglu[(tiles(rows, tile_rows) * tiles(width, tile_width),)](
            x, y, dout, out, dy, rows, width, *strides, tile_rows, tile_width, num_warps=_WARPS
        )


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    x: tl.tensor,
    y: tl.tensor,
    dout: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # dx in the backward pass
    dy: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    x_row_stride: tl.tensor,
    y_row_stride: tl.tensor,
    x_stride: tl.tensor,
    y_stride: tl.tensor,
    tile_rows: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    across = (width - 1) // tile_width + 1
    row = (tl.program_id(0) // across).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * tile_width
    column = column + tl.arange(0, tile_width)[None, :]
    inside, place = (row < rows) & (column < width), row * width + column
    gate = tl.load(x + row * x_row_stride + column * x_stride, inside).to(tl.float32)
    value = tl.load(y + row * y_row_stride + column * y_stride, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if dout is None:
        tl.store(out + place, gate * sigmoid * value, inside)
    else:
        gradient = tl.load(dout + place, inside).to(tl.float32) * sigmoid
        tl.store(out + place, gradient * value * (1 + gate * (1 - sigmoid)), inside)
        tl.store(dy + place, gradient * gate, inside)
