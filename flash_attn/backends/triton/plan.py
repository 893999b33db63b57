"""The launches that serve a request. Nothing here runs one, or waits for the GPU."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flash_attn.backends.interface import is_invariant
from flash_attn.backends.triton import arguments
from flash_attn.backends.triton.arguments import floats, view, view_if_any
from flash_attn.backends.triton.gpu import Gpu
from flash_attn.backends.triton.kernels.append import append, rotate_queries
from flash_attn.backends.triton.kernels.backward import Gradients, Saved, backward_queries
from flash_attn.backends.triton.kernels.backward_keys import backward_keys
from flash_attn.backends.triton.kernels.bias_gradient import TileCounts, backward_bias
from flash_attn.backends.triton.kernels.forward import (
    MAX_SPLITS,
    Inputs,
    Parts,
    Results,
    forward,
    merge,
)
from flash_attn.backends.triton.kernels.schedule import programs
from flash_attn.backends.triton.kernels.sequences import Axis, Layout
from flash_attn.backends.triton.launch import Launch
from flash_attn.backends.triton.tiles import (
    Tile,
    Tiles,
    tiles_for,
    width_of,
    with_room_for_bias,
    with_room_for_qv,
    with_room_to_scatter,
    with_rows,
)
from flash_attn.core.request import Backprop, Request, Sizes

_COPIED_ROWS = 8  # by one program that appends or rotates rows
_FEWEST_KEYS_OF_A_SPLIT = 256


def forward_launches(
    request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None, gpu: Gpu
) -> Iterator[Launch]:
    layout, scoring = arguments.layout_of(request, sizes), arguments.scoring_of(request, sizes)
    widths, q = _widths(sizes), request.q
    rotary, descales = arguments.rotary_of(request), arguments.descales_of(request)
    if request.k_new is not None and request.v_new is not None and layout.appended.rows:
        views = map(view, (request.k_new, request.v_new, request.k, request.v))
        grid = programs(layout.appended, sizes.batch, 1, sizes.kv_heads, _COPIED_ROWS), 1, 1
        yield Launch(append, grid, (*views, layout, rotary, descales), (_COPIED_ROWS, max(widths)))
    if rotary is not None:
        q = q.new_empty(q.shape)
        values = view(request.q), view(q), layout, rotary, int(request.rotary_moves_queries)
        grid = programs(layout.queries, sizes.batch, 1, sizes.heads, _COPIED_ROWS), 1, 1
        yield Launch(rotate_queries, grid, values, (_COPIED_ROWS, widths[0]))

    tiles, fold = _tiles(request, gpu, widths), _fold(request, layout)
    is_short = _mean_length(layout.queries, sizes.batch) * fold <= tiles.decode.owned
    invariant = is_invariant(request)  # the two tiles round differently
    tile = tiles.decode if is_short and not invariant else tiles.forward
    if request.indices is not None:
        is_few = request.index_queries == 1 and layout.group <= tiles.decode.owned
        tile, fold = _within_a_row(request, layout, tiles.decode if is_few else tiles.forward)
    # Triton shares the stages between a look-up and the load that needs it.
    look_ups = (layout.pages is not None) + (request.indices is not None)
    tile = tile._replace(stages=tile.stages + look_ups * (tile.stages - 1))
    count = _query_programs(layout, fold, tile)
    splits = _splits(request, layout, count, gpu)
    results, parts = Results(view(out), floats(lse), float(request.blind_lse)), _parts(out, splits)
    tensors = view(q), view(request.k), view(request.v), view_if_any(request.qv)
    inputs = Inputs(
        *tensors, arguments.indices_of(request), descales, floats(request.sinks), int(invariant)
    )
    mask = arguments.mask_of(request, request.mask_by_query)
    given = inputs, results, parts, layout, scoring, mask, fold
    yield _tiled(forward, count, given, tile, widths, splits)
    if splits > 1:
        grid = out.shape[:-1].numel(), 1, 1
        yield Launch(merge, grid, (results, parts, sizes.heads, sizes.q_rows, splits), widths[1:])


def backward_launches(
    request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor, gpu: Gpu
) -> Iterator[Launch]:
    layout, scoring = arguments.layout_of(request, sizes), arguments.scoring_of(request, sizes)
    widths = _widths(sizes)
    tiles, fold = _tiles(request, gpu, widths), _fold(request, layout)
    q, k, v, dout = map(view, (request.q, request.k, request.v, backprop.dout))
    norms = floats(None if request.bias is None else torch.empty_like(delta))
    qv, indices = view_if_any(request.qv), arguments.indices_of(request)
    saved = Saved(q, k, v, qv, indices, dout, torch.empty_like(delta), delta, norms)
    by_query = layout, scoring, arguments.mask_of(request, request.mask_by_query)
    by_key = layout, scoring, arguments.mask_of(request, request.mask_by_key)

    tile = with_room_to_scatter(tiles.queries, max(widths)) if scatters(request) else tiles.queries
    if request.indices is not None:
        tile, fold = _within_a_row(request, layout, tile._replace(stages=1))
    dq, dqv, dk, dv = map(view_if_any, (backprop.dq, backprop.dqv, backprop.dk, backprop.dv))
    into = Gradients(dq, dqv, dk, dv) if scatters(request) else Gradients(dq, dqv, None, None)
    values = saved, view(backprop.out), backprop.lse, floats(backprop.dlse), into, *by_query, fold
    yield _tiled(backward_queries, _query_programs(layout, fold, tile), values, tile, widths)
    if scatters(request):
        return

    tile = tiles.keys
    if request.indices is not None:  # a tile's other keys are idle while an entry's are summed
        tile = with_rows(tile._replace(stages=1), request.index_keys)
    count = programs(layout.keys, sizes.batch, sizes.kv_heads, 1, tile.owned)
    inverse = arguments.inverse_of(request, sizes, tile.owned)
    for sums in ((dk, None), (None, dv)) if tiles.keys_twice else ((dk, dv),):
        into = Gradients(None, None, *sums)
        yield _tiled(backward_keys, count, (saved, into, *by_key, inverse), tile, widths)

    if backprop.dbias is not None:
        tile = tiles.queries._replace(stages=1)
        own, summed = _bias_tiles(backprop.dbias, sizes, tile)
        dbias = arguments.bias_of(backprop.dbias)
        yield _tiled(
            backward_bias, math.prod(own), (saved, dbias, own, summed, *by_query), tile, widths
        )


def scatters(request: Request) -> bool:
    """Whether the backward pass adds to dk and dv, which must then be zeros in fp32."""
    return request.indices is not None and not request.deterministic


def _within_a_row(request: Request, layout: Layout, tile: Tile) -> tuple[Tile, int]:
    """A tile whose queries share a row of the indices, and how many heads it folds."""
    if request.index_queries > 1:
        return with_rows(tile, request.index_queries), 1
    tile = with_rows(tile, layout.group)
    return tile, tile.owned


def _query_programs(layout: Layout, fold: int, tile: Tile) -> int:
    heads = layout.kv_heads * -(-layout.group // fold)
    return programs(layout.queries, layout.batch, heads, fold, tile.owned)


def _tiles(request: Request, gpu: Gpu, widths: tuple[int, int]) -> Tiles:
    tiles = tiles_for(gpu, max(widths))
    if request.qv is not None and widths[0] > 64:
        tiles = with_room_for_qv(tiles)
    return tiles if request.bias is None else with_room_for_bias(tiles)


def _fold(request: Request, layout: Layout) -> int:
    """How many heads share a tile of queries. A block mask has its own lists for each head."""
    return layout.group if request.mask_by_query is None else 1


def _bias_tiles(dbias: Tensor, sizes: Sizes, tile: Tile) -> tuple[TileCounts, TileCounts]:
    """How many tiles the gradient has along each axis, and how many each of them sums."""
    rows, columns = -(-sizes.q_rows // tile.owned), -(-sizes.k_rows // tile.streamed)
    every = sizes.batch, sizes.heads, rows, columns
    extents = (1,) * (4 - dbias.dim()) + dbias.shape
    own = [count if extent > 1 else 1 for count, extent in zip(every, extents, strict=True)]
    return TileCounts(*own), TileCounts(*(a // b for a, b in zip(every, own, strict=True)))


def _tiled(
    kernel: Any,
    count: int,
    values: tuple[Any, ...],
    tile: Tile,
    widths: tuple[int, int],
    splits: int = 1,
) -> Launch:
    constants = tile.owned, tile.streamed, *widths
    return Launch(kernel, (count, splits, 1), values, constants, tile.warps, tile.stages)


def _widths(sizes: Sizes) -> tuple[int, int]:
    return width_of(sizes.head_dim), width_of(sizes.value_dim)


def _mean_length(axis: Axis, batch: int) -> int:
    rows: int = axis.rows
    return -(-rows // batch) if axis.offsets.numel() else rows


def _splits(request: Request, layout: Layout, count: int, gpu: Gpu) -> int:
    """As many as were asked for, or else enough to give each processor two programs."""
    if request.seqused_q is not None:  # `merge` would write the rows that it leaves out
        return 1
    keys = layout.keys.rows if layout.pages else _mean_length(layout.keys, layout.batch)
    if request.indices is not None:
        keys = request.indices.shape[-1] * request.index_keys
    processors = max(gpu.processors - request.sm_margin, 1)
    chosen = min(2 * processors // count, keys // _FEWEST_KEYS_OF_A_SPLIT)
    return max(1, min(int(request.splits) if request.splits > 0 else chosen, MAX_SPLITS.value))


def _parts(out: Tensor, splits: int) -> Parts:
    if splits == 1:
        return Parts(arguments.NO_VIEW, floats(None), floats(None))
    *lead, heads, dim = out.shape
    parts = out.new_empty((*lead, heads * splits, dim), dtype=torch.float32)
    return Parts(view(parts), *(parts.new_empty(parts.shape[:-1]) for _ in range(2)))
