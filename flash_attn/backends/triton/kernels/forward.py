"""The forward pass: a program owns a tile of queries, and runs an online softmax over the keys.

With GQA, the query heads of one KV head share a tile, so decoding reads each key once. The grid's
second axis splits the keys (split-K); `merge` then joins the parts.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.band import Range, blocks_in, hide, keys_seen
from flash_attn.backends.triton.kernels.memory import (
    Place,
    View,
    load,
    read,
    statistic,
    store,
    write,
)
from flash_attn.backends.triton.kernels.schedule import find_work, tile_rows
from flash_attn.backends.triton.kernels.scores import LOG2_E, Pairs, Scoring, drop, score, unit
from flash_attn.backends.triton.kernels.sequences import Layout, cache_place, find_sequence

MAX_SPLITS = tl.constexpr(64)
_INFINITY = tl.constexpr(float("inf"))


class Results(NamedTuple):
    out: View
    lse: tl.tensor
    blind_lse: tl.tensor  # of a row that sees no key and has no sink


@triton.jit
def forward(
    q: View,
    k: View,
    v: View,
    sinks: tl.tensor,
    results: Results,
    parts: Results,
    layout: Layout,
    scoring: Scoring,
    owned: tl.constexpr,
    streamed: tl.constexpr,
    head_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """With several splits, fill `parts`: fp32, and with one head for each head and split."""
    work = find_work(layout.queries, layout.batch, layout.kv_heads, layout.group, owned, True)
    sequence = find_sequence(layout, work.sequence)
    if work.first >= sequence.q.length * layout.group:
        return
    rows = tile_rows(work, sequence.q, layout.group, owned)
    queries = rows.row - sequence.q.start
    q_tile = load(q, rows, head_width)
    band = keys_seen(scoring.window, sequence, queries)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = _share(band.some, split, splits, streamed)

    peak, total = tl.full((owned,), -_INFINITY, tl.float32), tl.zeros((owned,), tl.float32)
    weighted = tl.zeros((owned, value_width), tl.float32)
    for step in range(blocks_in(share, streamed)):
        first = share.begin + step * streamed
        keys = first + tl.arange(0, streamed)
        block = cache_place(layout, sequence.k, keys, work.head, keys < share.end)
        pairs = Pairs(sequence, rows.head[:, None], queries[:, None], keys[None, :])
        scores, _ = score(scoring, pairs, tl.dot(q_tile, tl.trans(load(k, block, head_width))))
        scores = hide(scores, band, first, -_INFINITY)
        previous, peak = peak, tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(peak > -_INFINITY, peak, 0.0)
        # Subtract before scaling: the rounding error of a huge, scaled peak would overflow exp2.
        weights = tl.exp2((scores - base[:, None]) * (unit(scoring) * LOG2_E))
        decay = tl.exp2((previous - base) * (unit(scoring) * LOG2_E))
        total = total * decay + tl.sum(weights, 1)
        weights = drop(scoring, pairs, weights).to(q_tile.dtype)
        weighted = tl.dot(weights, load(v, block, value_width), weighted * decay[:, None])

    sink = read(sinks, rows.head, rows.exists & sequence.real & (split == 0), -_INFINITY)
    weighted, peak, total = _add_sink(sink, weighted, peak * unit(scoring), total)
    if splits == 1:
        _finish(results, rows, scoring.heads, layout.queries.rows, weighted, peak, total)
    else:
        part = Place(rows.entry, rows.row, rows.head * splits + split, rows.exists)
        _finish(parts, part, scoring.heads * splits, layout.queries.rows, weighted, peak, total)


@triton.jit
def merge(
    results: Results,
    parts: Results,
    heads: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    value_width: tl.constexpr,
) -> None:
    """One row of the results: a softmax over its parts, whose LSEs are the scores."""
    index = tl.program_id(0)
    entry, row, head = index // heads // rows, index // heads % rows, index % heads
    split = tl.arange(0, MAX_SPLITS)
    each = Place(entry, row, head * splits + split, split < splits)
    scores = tl.load(parts.lse + statistic(each, heads * splits, rows), each.exists, -_INFINITY)
    peak = tl.max(scores, 0, keep_dims=True)
    weights = tl.exp2((scores - tl.where(peak > -_INFINITY, peak, 0.0)) * LOG2_E)
    weighted = tl.sum(weights[:, None] * load(parts.out, each, value_width), 0, keep_dims=True)
    place = Place(entry, row, head + tl.arange(0, 1), tl.full((1,), True, tl.int1))
    _finish(results, place, heads, rows, weighted, peak, tl.sum(weights, 0, keep_dims=True))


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
    smaller = tl.where(sink > -_INFINITY, tl.exp(-tl.abs(sink - peak)), 0.0)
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
