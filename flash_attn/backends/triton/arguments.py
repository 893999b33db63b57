"""A request's parts in the form that the kernels take."""

import math

import torch
from torch import Tensor

from flash_attn.backends.layout import broadcast_strides, indexable
from flash_attn.backends.triton.kernels import sequences
from flash_attn.backends.triton.kernels.append import Rotary
from flash_attn.backends.triton.kernels.band import Window
from flash_attn.backends.triton.kernels.block_mask import Mask
from flash_attn.backends.triton.kernels.dropout import Dropout
from flash_attn.backends.triton.kernels.fp8 import Descale, Descales
from flash_attn.backends.triton.kernels.indices import Indices, Inverse
from flash_attn.backends.triton.kernels.memory import View
from flash_attn.backends.triton.kernels.scores import Bias, Modifiers, Scoring
from flash_attn.backends.triton.kernels.sequences import Axis, Layout, Pages
from flash_attn.core.request import Request, Sizes

MAX_ROWS: int = sequences.MAX_ROWS.value

# An empty tensor's address is null.
_NO_INTEGERS = torch.empty(0, dtype=torch.int32, device="cpu")
_NO_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")
NO_VIEW = View(_NO_FLOATS, 0, 0, 0, 0)


def floats(array: Tensor | None) -> Tensor:
    return _NO_FLOATS if array is None else array


def view(tensor: Tensor) -> View:
    entry, row, head, _ = (0, *tensor.stride())[-4:]
    return View(indexable(tensor), entry, row, head, tensor.shape[-1])


def view_if_any(tensor: Tensor | None) -> View | None:
    return None if tensor is None else view(tensor)


def layout_of(request: Request, sizes: Sizes) -> Layout:
    table, pages, k_rows = request.page_table, None, sizes.k_rows
    if table is not None:
        pages = Pages(table, table.stride(0), sizes.k_rows)
        k_rows = min(table.shape[1] * sizes.k_rows, MAX_ROWS)
    new_rows = 0 if request.k_new is None else request.k_new.shape[-3]
    q_offsets = _offsets(request.cu_seqlens_q)
    shared = request.cu_seqlens_k is request.cu_seqlens_q
    k_offsets = q_offsets if shared else _offsets(request.cu_seqlens_k)
    return Layout(
        sizes.batch,
        sizes.kv_heads,
        sizes.heads // sizes.kv_heads,
        Axis(sizes.q_rows, q_offsets, _integers(request.seqused_q)),
        Axis(k_rows, k_offsets, _integers(request.seqused_k)),
        Axis(new_rows, _offsets(request.cu_seqlens_new if new_rows else None), _NO_INTEGERS),
        _integers(request.leftpad_k),
        _integers(request.batch_index),
        sizes.k_batches,
        pages,
    )


def scoring_of(request: Request, sizes: Sizes) -> Scoring:
    left, right = (
        MAX_ROWS if side < 0 else min(int(side), MAX_ROWS)
        for side in (request.window_left, request.window_right)
    )
    window = Window(left, right, min(max(int(request.chunk), 0), MAX_ROWS), int(request.top_left))
    modifiers = _modifiers(request, sizes)
    bias = None if request.bias is None else bias_of(request.bias)
    return Scoring(float(sizes.scale), sizes.heads, window, modifiers, bias, _dropout(request))


def bias_of(bias: Tensor) -> Bias:
    return Bias(indexable(bias), *broadcast_strides(bias, 4))


def mask_of(request: Request, lists: Tensor | None) -> Mask | None:
    """`lists` is the request's `mask_by_query` or `mask_by_key`."""
    if lists is None:
        return None
    sequence, head, block, _ = broadcast_strides(lists, 4)
    return Mask(lists, sequence, head, block, request.mask_runs, request.mask_bitmaps)


def indices_of(request: Request) -> Indices | None:
    if (indices := request.indices) is None:
        return None
    shifts = _logarithm(request.index_queries), _logarithm(request.index_keys)
    sequence, block, head, _ = broadcast_strides(indices, 4)
    return Indices(indices, sequence, block, head, indices.shape[-1], *shifts)


def inverse_of(request: Request, sizes: Sizes, tile: int) -> Inverse | None:
    """For tiles of so many keys. It sorts the entries on the device."""
    if (indices := request.indices) is None:
        return None
    entries = indices[(None,) * (4 - indices.dim())].transpose(1, 2).flatten(2)
    bucket, count = max(tile, request.index_keys), entries.shape[2]
    # An entry that names nothing lands in a bucket before the first, or after the last.
    codes = entries.clamp(-1, (sizes.k_rows // bucket + 1) * bucket // request.index_keys).long()
    codes = codes // (bucket // request.index_keys) * count
    codes = codes.add_(torch.arange(count, device=codes.device)).contiguous().sort().values
    sequence, head, _ = broadcast_strides(codes, 3)
    return Inverse(codes, sequence, head, count, _logarithm(bucket))


def descales_of(request: Request) -> Descales | None:
    if request.k.dtype is not torch.float8_e4m3fn:
        return None
    factors = floats(request.k_descale), floats(request.v_descale)
    return Descales(*(Descale(tensor, *broadcast_strides(tensor, 2)) for tensor in factors))


def rotary_of(request: Request) -> Rotary | None:
    if request.rotary_cos is None:
        return None
    rows, half = request.rotary_cos.shape
    gap = 1 if request.rotary_interleaved else half
    positions = request.seqused_k if request.rotary_positions is None else request.rotary_positions
    return Rotary(request.rotary_cos, request.rotary_sin, rows, half, gap, positions)


def _logarithm(power: int) -> int:
    return int(power).bit_length() - 1


def _integers(array: Tensor | None) -> Tensor:
    return _NO_INTEGERS if array is None else array


def _offsets(cu_seqlens: Tensor | None) -> Tensor:
    """The kernels search offsets, so these must not fall. A fixed buffer may end in 0 or -1."""
    return _NO_INTEGERS if cu_seqlens is None else cu_seqlens.cummax(0).values


def _modifiers(request: Request, sizes: Sizes) -> Modifiers | None:
    softcap, slopes = float(request.softcap), request.alibi_slopes
    if not softcap and slopes is None and request.bias is None and sizes.scale > 0:
        return None
    stride = slopes.stride(0) if slopes is not None and slopes.dim() == 2 else 0
    return Modifiers(softcap, 1 / softcap if softcap else 0.0, floats(slopes), stride)


def _dropout(request: Request) -> Dropout | None:
    share = request.dropout
    if not share:
        return None
    return Dropout(request.rng_state, math.floor(share * 65536), 1 / (1 - share))
