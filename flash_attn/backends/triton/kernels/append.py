"""Writes new rows into the cache, and applies RoPE to them and to the queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.fp8 import Descales, factor, quantize
from flash_attn.backends.triton.kernels.memory import Place, View, load, load_columns, spoil, store
from flash_attn.backends.triton.kernels.schedule import find_work, tile_rows
from flash_attn.backends.triton.kernels.sequences import Layout, cache_place, key_room, room


class Rotary(NamedTuple):
    """Contiguous (rows, half) tables, which rotate the first 2 * half features."""

    cos: tl.tensor
    sin: tl.tensor
    rows: tl.tensor
    half: tl.tensor
    gap: tl.tensor  # between the two features of a pair: 1, or `half`
    positions: tl.tensor  # (batch) of each sequence's first new row


@triton.jit
def append(
    k_new: View,
    v_new: View,
    k: View,
    v: View,
    layout: Layout,
    rotary: "Rotary | None",
    descales: "Descales | None",
    owned: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A padded sequence writes nothing, and another only the rows that have a place."""
    work = find_work(layout.appended, layout.batch, 1, layout.kv_heads, owned, False)
    if (work.sequence < 0) | (work.sequence >= layout.batch):
        return
    new, cache = room(layout.appended, work.sequence, layout.batch), key_room(layout, work.sequence)
    rows = tile_rows(work, new, layout.kv_heads, layout.kv_heads, owned)
    steps = rows.row - new.start
    used = tl.load(layout.keys.used + work.sequence)
    keys = tl.where(used < 0, cache.length, tl.minimum(used, cache.length)) + steps
    fits = rows.exists & (keys < cache.length)
    target = cache_place(layout, cache, keys, rows.head, fits)
    if rotary is None:
        k_tile = load(k_new, rows, width)
    else:
        k_tile = _rotated(k_new, rows, rotary, work.sequence, steps, width)
    k_tile, v_tile = k_tile.to(k_new.data.dtype.element_ty), load(v_new, rows, width)
    if descales is not None:
        k_tile = quantize(
            k_tile, factor(descales.k, work.sequence, rows.head, rows.exists)[:, None]
        )
        v_tile = quantize(
            v_tile, factor(descales.v, work.sequence, rows.head, rows.exists)[:, None]
        )
    store(k, target, k_tile)
    store(v, target, v_tile)


@triton.jit
def rotate_queries(
    q: View,
    rotated: View,
    layout: Layout,
    rotary: Rotary,
    step: tl.tensor,
    owned: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Each query's position is `step` past that of the one before it."""
    heads = layout.kv_heads * layout.group
    work = find_work(layout.queries, layout.batch, 1, heads, owned, False)
    if (work.sequence < 0) | (work.sequence >= layout.batch):
        return
    span = room(layout.queries, work.sequence, layout.batch)
    rows = tile_rows(work, span, heads, heads, owned)
    steps = (rows.row - span.start) * step
    store(rotated, rows, _rotated(q, rows, rotary, work.sequence, steps, width))


@triton.jit
def _rotated(
    view: View,
    rows: Place,
    rotary: Rotary,
    sequence: tl.tensor,
    steps: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """The rotated features are NaN where the tables have no row for the position."""
    positions = tl.load(rotary.positions + sequence).to(tl.int64) + steps
    known = ((positions >= 0) & (positions < rotary.rows))[:, None]
    columns = tl.arange(0, width)
    rotates, is_second = (columns < 2 * rotary.half)[None, :], columns // rotary.gap % 2 == 1
    pair = columns // (2 * rotary.gap) * rotary.gap + columns % rotary.gap
    angles = positions[:, None] * rotary.half + pair[None, :]
    cos = spoil(tl.load(rotary.cos + angles, rotates & known).to(tl.float32), ~known)
    sin = tl.load(rotary.sin + angles, rotates & known).to(tl.float32)
    own = load(view, rows, width).to(tl.float32)
    partners = columns + tl.where(is_second, -rotary.gap, rotary.gap)
    partner = load_columns(view, rows, partners).to(tl.float32)
    return tl.where(rotates, own * cos + partner * tl.where(is_second[None, :], sin, -sin), own)
