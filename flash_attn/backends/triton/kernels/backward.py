"""The backward pass: one kernel owns queries and sums dq, the next owns keys and sums dk and dv.

Both recompute the weights. That is seven matrix products where five would do, but it needs no
atomic addition and no fp32 copy of dq, and every result is deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.band import (
    Band,
    Range,
    blocks_in,
    keys_seen,
    queries_seeing,
)
from flash_attn.backends.triton.kernels.block_mask import Bitmap, Mask, enter_run, runs_of
from flash_attn.backends.triton.kernels.memory import Place, View, load, read, statistic, store
from flash_attn.backends.triton.kernels.schedule import (
    QueryTile,
    find_queries,
    find_work,
    tile_rows,
)
from flash_attn.backends.triton.kernels.scores import Pairs, Scoring, drop, offset_of, recompute
from flash_attn.backends.triton.kernels.sequences import (
    Layout,
    Sequence,
    cache_place,
    find_sequence,
)

_COARSE_LSE = tl.constexpr(-(2.0**12))


class Saved(NamedTuple):
    """What both kernels read."""

    q: View
    k: View
    v: View
    dout: View
    offsets: tl.tensor  # `offset_of` each row's LSE, which `backward_queries` writes
    delta: tl.tensor  # sum(dout * out) - dlse, likewise
    # With a bias, it also writes a factor for each row's weights. That is 1, unless a bias such as
    # -1e9 on the whole row has rounded away part of the LSE, so that they no longer sum to 1.
    norms: tl.tensor


class _Queries(NamedTuple):
    """What a program holds of the queries that it owns."""

    q: tl.tensor
    dout: tl.tensor
    offset: tl.tensor
    delta: tl.tensor


class _QuerySums(NamedTuple):
    dq: tl.tensor
    weights: tl.tensor


class _Keys(NamedTuple):
    """What a program holds of the keys that it owns."""

    sequence: Sequence
    keys: tl.tensor
    k: tl.tensor
    v: tl.tensor


@triton.jit
def backward_queries(
    saved: Saved,
    out: View,
    lses: tl.tensor,
    dlse: tl.tensor,
    dq: View,
    layout: Layout,
    scoring: Scoring,
    mask: "Mask | None",
    fold: tl.tensor,
    owned: tl.constexpr,
    streamed: tl.constexpr,
    head_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    work, kv_head = find_queries(layout, fold, owned)
    sequence = find_sequence(layout, work.sequence)
    if work.first >= sequence.q.length * fold:
        return
    rows = tile_rows(work, sequence.q, fold, owned)
    tile = QueryTile(sequence, kv_head, rows.head, rows.row - sequence.q.start)
    q, dout = load(saved.q, rows, head_width), load(saved.dout, rows, value_width)
    index = statistic(rows, scoring.heads, layout.queries.rows)
    delta = tl.sum(dout.to(tl.float32) * load(out, rows, value_width).to(tl.float32), 1)
    delta -= read(dlse, index, rows.exists, 0.0)
    tl.store(saved.delta + index, delta, rows.exists)
    lse = tl.load(lses + index, rows.exists, 0.0)
    own = _Queries(q, dout, offset_of(scoring, lse), delta)
    tl.store(saved.offsets + index, own.offset, rows.exists)

    band = keys_seen(scoring.window, sequence, tile.queries)
    sums = _QuerySums(tl.zeros((owned, head_width), tl.float32), tl.zeros((owned,), tl.float32))
    if mask is None:
        sums = _sum_over_keys(sums, own, tile, saved, layout, scoring, band, None, streamed)
    else:
        runs = runs_of(mask, work.sequence, work.head, work.first)
        for run in range(runs.begin, runs.end):
            part, bits = enter_run(mask, run, band, tile.queries)
            sums = _sum_over_keys(sums, own, tile, saved, layout, scoring, part, bits, streamed)
    dq_sum = sums.dq
    if scoring.bias is not None:
        norms = 1 / tl.where((lse < _COARSE_LSE) & (sums.weights > 0), sums.weights, 1.0)
        tl.store(saved.norms + index, norms, rows.exists)
        dq_sum *= norms[:, None]
    store(dq, rows, dq_sum * scoring.scale)


@triton.jit
def _sum_over_keys(
    sums: _QuerySums,
    own: _Queries,
    tile: QueryTile,
    saved: Saved,
    layout: Layout,
    scoring: Scoring,
    band: Band,
    bitmap: "Bitmap | None",
    streamed: tl.constexpr,
) -> _QuerySums:
    dq_sum, total = sums.dq, sums.weights
    for step in range(blocks_in(band.some, streamed)):
        first = band.some.begin + step * streamed
        keys = first + tl.arange(0, streamed)
        block = cache_place(layout, tile.sequence.k, keys, tile.kv_head, keys < band.some.end)
        k, v = load(saved.k, block, own.q.shape[1]), load(saved.v, block, own.dout.shape[1])
        pairs = Pairs(tile.sequence, tile.heads[:, None], tile.queries[:, None], keys[None, :])
        products, offset = tl.dot(own.q, tl.trans(k)), own.offset[:, None]
        weights, damped = recompute(scoring, pairs, products, offset, band, bitmap, first)
        if scoring.bias is not None:
            total += tl.sum(weights, 1)
        dweights = drop(scoring, pairs, tl.dot(own.dout, tl.trans(v)))
        dq_sum = tl.dot((damped * (dweights - own.delta[:, None])).to(k.dtype), k, dq_sum)
    return _QuerySums(dq_sum, total)


@triton.jit
def backward_keys(
    saved: Saved,
    dk: "View | None",
    dv: "View | None",
    layout: Layout,
    scoring: Scoring,
    mask: "Mask | None",
    owned: tl.constexpr,
    streamed: tl.constexpr,
    head_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """Tiles are transposed, keys by queries. Where registers hold only one sum, it runs twice."""
    work = find_work(layout.keys, layout.batch, layout.kv_heads, 1, owned, False)
    sequence = find_sequence(layout, work.sequence)
    if work.first >= sequence.k.length:
        return
    keys = work.first + tl.arange(0, owned)
    rows = cache_place(layout, sequence.k, keys, work.head, keys < sequence.k.length)
    own = _Keys(sequence, keys, load(saved.k, rows, head_width), load(saved.v, rows, value_width))

    band = queries_seeing(scoring.window, sequence, keys)
    heads = Range(work.head * layout.group, (work.head + 1) * layout.group)
    dk_sum = tl.zeros((owned, head_width), tl.float32)
    dv_sum = tl.zeros((owned, value_width), tl.float32)
    if mask is None:
        dk_sum, dv_sum = _sum_over_queries(
            dk_sum, dv_sum, dk, dv, own, heads, saved, layout, scoring, band, None, streamed
        )
    else:
        for head in range(heads.begin, heads.end):
            one, runs = Range(head, head + 1), runs_of(mask, work.sequence, head, work.first)
            for run in range(runs.begin, runs.end):
                part, bits = enter_run(mask, run, band, keys)
                dk_sum, dv_sum = _sum_over_queries(
                    dk_sum, dv_sum, dk, dv, own, one, saved, layout, scoring, part, bits, streamed
                )
    if dk is not None:
        store(dk, rows, dk_sum * scoring.scale)
    if dv is not None:
        store(dv, rows, dv_sum)


@triton.jit
def _sum_over_queries(
    dk_sum: tl.tensor,
    dv_sum: tl.tensor,
    dk: "View | None",
    dv: "View | None",
    own: _Keys,
    heads: Range,
    saved: Saved,
    layout: Layout,
    scoring: Scoring,
    band: Band,
    bitmap: "Bitmap | None",
    streamed: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One loop over all the heads keeps the pipeline of loads full."""
    sequence, blocks = own.sequence, blocks_in(band.some, streamed)
    for step in range(blocks * (heads.end - heads.begin)):
        head = heads.begin + step // blocks
        first = band.some.begin + step % blocks * streamed
        top, steps = sequence.q.start + first, tl.arange(0, streamed)
        block = Place(sequence.q.entry, top + steps, head, steps < band.some.end - first)
        q, dout = load(saved.q, block, own.k.shape[1]), load(saved.dout, block, own.v.shape[1])
        index = statistic(Place(block.entry, top, head, True), scoring.heads, layout.queries.rows)
        offset = tl.load(saved.offsets + index + steps, block.exists, 0.0)[None, :]
        pairs = Pairs(sequence, head, (first + steps)[None, :], own.keys[:, None])
        products = tl.dot(own.k, tl.trans(q))
        weights, damped = recompute(scoring, pairs, products, offset, band, bitmap, first)
        if scoring.bias is not None:
            norms = tl.load(saved.norms + index + steps, block.exists, 0.0)[None, :]
            weights, damped = weights * norms, damped * norms
        if dv is not None:
            dv_sum = tl.dot(drop(scoring, pairs, weights).to(q.dtype), dout, dv_sum)
        if dk is not None:
            delta = tl.load(saved.delta + index + steps, block.exists, 0.0)[None, :]
            dlogits = damped * (drop(scoring, pairs, tl.dot(own.v, tl.trans(dout))) - delta)
            dk_sum = tl.dot(dlogits.to(q.dtype), q, dk_sum)
    return dk_sum, dv_sum
