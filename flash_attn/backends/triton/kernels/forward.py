"""The forward pass: a program owns a tile of queries, and runs an online softmax over the keys.

With GQA, the query heads of one KV head share a tile, so decoding reads each key once. The grid's
second axis splits the keys (split-K); `merge` then joins the parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.band import (
    Band,
    Range,
    blocks_in,
    hide,
    keys_seen,
    narrow,
    sees_missing_keys,
)
from flash_attn.backends.triton.kernels.block_mask import (
    Bitmap,
    Mask,
    enter_run,
    hide_bits,
    runs_of,
)
from flash_attn.backends.triton.kernels.fp8 import Descales, factor, widen
from flash_attn.backends.triton.kernels.indices import Indices, in_band, keys_in, streamed_range
from flash_attn.backends.triton.kernels.memory import (
    Place,
    View,
    load,
    read,
    spoil,
    statistic,
    store,
    write,
)
from flash_attn.backends.triton.kernels.schedule import QueryTile, find_queries, tile_rows
from flash_attn.backends.triton.kernels.scores import (
    INFINITY,
    LOG2_E,
    Pairs,
    Scoring,
    drop,
    score,
    unit,
)
from flash_attn.backends.triton.kernels.sequences import (
    Layout,
    cache_place,
    find_sequence,
    first_lost_key,
)

MAX_SPLITS = tl.constexpr(64)


class Results(NamedTuple):
    out: View
    lse: tl.tensor
    blind_lse: tl.tensor  # of a row that sees no key and has no sink


class Parts(NamedTuple):
    """The softmax of each split: fp32, and with one head for each head and split.

    An LSE would lose the total beside a huge peak.
    """

    weighted: View
    peak: tl.tensor
    total: tl.tensor


class Softmax(NamedTuple):
    """The online softmax of a tile's rows. `peak` lacks the factor `unit(scoring)`."""

    peak: tl.tensor
    total: tl.tensor
    weighted: tl.tensor


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    qv: View | None
    indices: Indices | None
    descales: Descales | None  # with an FP8 cache
    sinks: tl.tensor
    invariant: tl.tensor  # if 1, a key has the same place in its block, whichever queries see it


@triton.jit
def forward(
    inputs: Inputs,
    results: Results,
    parts: Parts,
    layout: Layout,
    scoring: Scoring,
    mask: "Mask | None",
    fold: tl.tensor,
    owned: tl.constexpr,
    streamed: tl.constexpr,
    head_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """With several splits, fill `parts`."""
    work, kv_head = find_queries(layout, fold, owned)
    sequence = find_sequence(layout, work.sequence)
    if work.first >= sequence.q.length * fold:
        return
    rows = tile_rows(work, sequence.q, layout.group, fold, owned)
    queries = rows.row - sequence.q.start
    q = load(inputs.q, rows, head_width)
    qv = q if inputs.qv is None else load(inputs.qv, rows, value_width)
    tile = QueryTile(sequence, kv_head, work.first // fold, rows.head, queries)
    band = keys_seen(scoring.window, sequence, queries)
    split, splits = tl.program_id(1), tl.num_programs(1)
    if inputs.indices is None:
        band = narrow(band, _share(band.some, split, splits, streamed))

    softmax = Softmax(
        tl.full((owned,), -INFINITY, tl.float32),
        tl.zeros((owned,), tl.float32),
        tl.zeros((owned, value_width), tl.float32),
    )
    if mask is None:
        softmax = _attend(softmax, q, qv, tile, inputs, layout, scoring, band, None, streamed)
    else:
        runs = runs_of(mask, work.sequence, work.head, work.first)
        for run in range(runs.begin, runs.end):
            part, bits = enter_run(mask, run, band, queries)
            softmax = _attend(softmax, q, qv, tile, inputs, layout, scoring, part, bits, streamed)

    weighted, peak, total = softmax.weighted, softmax.peak * unit(scoring), softmax.total
    if inputs.descales is not None:
        weighted *= factor(inputs.descales.v, work.sequence, kv_head, sequence.real)
    sink = read(inputs.sinks, rows.head, rows.exists & sequence.real & (split == 0), -INFINITY)
    weighted, peak, total = _add_sink(sink, weighted, peak, total)
    total = spoil(total, sees_missing_keys(scoring.window, sequence, queries))
    # A bias or indices may hide a page that does not exist, so then `_attend` checks each key.
    if layout.pages is not None and scoring.bias is None and inputs.indices is None:
        begin, end = band.some.begin, band.some.end
        lost = first_lost_key(layout.pages, layout.cache_entries, sequence.k, begin, end)
        total = spoil(total, band.each.end > lost)
    if splits == 1:
        _finish(results, rows, scoring.heads, layout.queries.rows, weighted, peak, total)
    else:
        part = Place(rows.entry, rows.row, rows.head * splits + split, rows.exists)
        index = statistic(part, scoring.heads * splits, layout.queries.rows)
        store(parts.weighted, part, weighted)
        write(parts.peak, index, part.exists, peak)
        write(parts.total, index, part.exists, total)


@triton.jit
def merge(
    results: Results,
    parts: Parts,
    heads: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    value_width: tl.constexpr,
) -> None:
    """One row of the results: a softmax over its parts, whose peaks are the scores."""
    index = tl.program_id(0)
    entry, row, head = index // heads // rows, index // heads % rows, index % heads
    split = tl.arange(0, MAX_SPLITS)
    each = Place(entry, row, head * splits + split, split < splits)
    indices = statistic(each, heads * splits, rows)
    scores = tl.load(parts.peak + indices, each.exists, -INFINITY)
    peak = tl.max(scores, 0, keep_dims=True)
    weights = tl.exp2((scores - tl.where(peak > -INFINITY, peak, 0.0)) * LOG2_E)
    weighted = tl.sum(weights[:, None] * load(parts.weighted, each, value_width), 0, keep_dims=True)
    place = Place(entry, row, head + tl.arange(0, 1), tl.full((1,), True, tl.int1))
    total = tl.sum(weights * tl.load(parts.total + indices, each.exists, 0.0), 0, keep_dims=True)
    _finish(results, place, heads, rows, weighted, peak, total)


@triton.jit
def _attend(
    softmax: Softmax,
    q: tl.tensor,
    qv: tl.tensor,
    tile: QueryTile,
    inputs: Inputs,
    layout: Layout,
    scoring: Scoring,
    band: Band,
    bitmap: "Bitmap | None",
    streamed: tl.constexpr,
) -> Softmax:
    """The main loop, over the keys of a band, or this split's slots of the indices."""
    peak, total, weighted, sequence = softmax.peak, softmax.total, softmax.weighted, tile.sequence
    k_factor, v_factor = 1.0, 1.0
    if inputs.descales is not None:
        k_factor = factor(inputs.descales.k, sequence.number, tile.kv_head, sequence.real)
        v_factor = factor(inputs.descales.v, sequence.number, tile.kv_head, sequence.real)
    rows = streamed_range(inputs.indices, band)
    if inputs.indices is not None:
        rows = _share(rows, tl.program_id(1), tl.num_programs(1), streamed)
    begin = rows.begin - rows.begin % streamed * inputs.invariant
    for step in range(blocks_in(Range(begin, rows.end), streamed)):
        first = begin + step * streamed
        keys = first + tl.arange(0, streamed)
        if inputs.indices is not None:
            keys = keys_in(inputs.indices, tile, band, keys, rows.end)
        seen = (keys >= band.some.begin) & (keys < band.some.end)
        block = cache_place(layout, sequence.k, keys, tile.kv_head, seen)
        products = tl.dot(q, tl.trans(widen(load(inputs.k, block, q.shape[1]), q.dtype))) * k_factor
        if inputs.qv is not None:
            v = widen(load(inputs.v, block, weighted.shape[1]), q.dtype)
            products += tl.dot(qv, tl.trans(v)) * v_factor
        pairs = Pairs(sequence, tile.heads[:, None], tile.queries[:, None], keys[None, :])
        scores, _ = score(scoring, pairs, products)
        if inputs.indices is None:
            scores = hide_bits(hide(scores, band, first, -INFINITY), bitmap, first, -INFINITY)
        else:
            scores = tl.where(in_band(band, keys), scores, -INFINITY)
        if layout.pages is not None and (scoring.bias is not None or inputs.indices is not None):
            scores = spoil(scores, ~block.exists[None, :] & (scores > -INFINITY))
        previous, peak = peak, tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(peak > -INFINITY, peak, 0.0)
        # Subtract before scaling: the rounding error of a huge, scaled peak would overflow exp2.
        weights = tl.exp2((scores - base[:, None]) * (unit(scoring) * LOG2_E))
        decay = tl.exp2((previous - base) * (unit(scoring) * LOG2_E))
        total = total * decay + tl.sum(weights, 1)
        if inputs.qv is None:
            v = widen(load(inputs.v, block, weighted.shape[1]), q.dtype)
        weighted = tl.dot(drop(scoring, pairs, weights).to(q.dtype), v, weighted * decay[:, None])
    return Softmax(peak, total, weighted)


@triton.jit
def _share(keys: Range, split: tl.tensor, splits: tl.tensor, block: tl.constexpr) -> Range:
    each = tl.cdiv(blocks_in(keys, block), splits) * block
    begin = keys.begin + split * each
    return Range(begin, tl.minimum(begin + each, keys.end))


@triton.jit
def _add_sink(
    sink: tl.tensor, weighted: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sink is one more key, with a zero value."""
    leads = sink > peak
    smaller = tl.where(sink > -INFINITY, tl.exp(-tl.abs(sink - peak)), 0.0)
    decay = tl.where(leads, smaller, 1.0)
    total = total * decay + tl.where(leads, 1.0, smaller)
    return weighted * decay[:, None], tl.maximum(peak, sink), total


@triton.jit
def _finish(
    results: Results,
    place: Place,
    heads: tl.tensor,
    rows: tl.tensor,
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
) -> None:
    blind = total == 0
    total = tl.where(blind, 1.0, total)
    store(results.out, place, weighted * (1 / total)[:, None])
    lse = tl.where(blind, results.blind_lse, peak + tl.log(total))
    write(results.lse, statistic(place, heads, rows), place.exists, lse)
