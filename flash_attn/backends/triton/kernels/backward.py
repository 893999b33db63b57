"""The backward pass: one kernel owns queries and sums dq, the next owns keys and sums dk and dv.

Both recompute the weights. That is seven matrix products where five would do, but it needs no
atomic addition and no scratch memory, and every result is deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.band import blocks_in, keys_seen, queries_seeing
from flash_attn.backends.triton.kernels.memory import Place, View, load, read, statistic, store
from flash_attn.backends.triton.kernels.schedule import find_work, tile_rows
from flash_attn.backends.triton.kernels.scores import Pairs, Scoring, drop, recompute
from flash_attn.backends.triton.kernels.sequences import Layout, cache_place, find_sequence


class Saved(NamedTuple):
    """What both kernels read."""

    q: View
    k: View
    v: View
    dout: View
    lse: tl.tensor
    delta: tl.tensor  # sum(dout * out) - dlse, which `backward_queries` writes


@triton.jit
def backward_queries(
    saved: Saved,
    out: View,
    dlse: tl.tensor,
    dq: View,
    layout: Layout,
    scoring: Scoring,
    owned: tl.constexpr,
    streamed: tl.constexpr,
    head_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    work = find_work(layout.queries, layout.batch, layout.kv_heads, layout.group, owned, True)
    sequence = find_sequence(layout, work.sequence)
    if work.first >= sequence.q.length * layout.group:
        return
    rows = tile_rows(work, sequence.q, layout.group, owned)
    queries = rows.row - sequence.q.start
    q, dout = load(saved.q, rows, head_width), load(saved.dout, rows, value_width)
    index = statistic(rows, scoring.heads, layout.queries.rows)
    lse = tl.load(saved.lse + index, rows.exists, 0.0)
    delta = tl.sum(dout.to(tl.float32) * load(out, rows, value_width).to(tl.float32), 1)
    delta -= read(dlse, index, rows.exists, 0.0)
    tl.store(saved.delta + index, delta, rows.exists)

    band = keys_seen(scoring.window, sequence, queries)
    dq_sum = tl.zeros((owned, head_width), tl.float32)
    for step in range(blocks_in(band.some, streamed)):
        first = band.some.begin + step * streamed
        keys = first + tl.arange(0, streamed)
        block = cache_place(layout, sequence.k, keys, work.head, keys < band.some.end)
        k, v = load(saved.k, block, head_width), load(saved.v, block, value_width)
        pairs = Pairs(sequence, rows.head[:, None], queries[:, None], keys[None, :])
        _, damped = recompute(scoring, pairs, tl.dot(q, tl.trans(k)), lse[:, None], band, first)
        dlogits = damped * (drop(scoring, pairs, tl.dot(dout, tl.trans(v))) - delta[:, None])
        dq_sum = tl.dot(dlogits.to(k.dtype), k, dq_sum)
    store(dq, rows, dq_sum * scoring.scale)


@triton.jit
def backward_keys(
    saved: Saved,
    dk: "View | None",
    dv: "View | None",
    layout: Layout,
    scoring: Scoring,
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
    k, v = load(saved.k, rows, head_width), load(saved.v, rows, value_width)

    band = queries_seeing(scoring.window, sequence, keys)
    blocks = blocks_in(band.some, streamed)
    dk_sum = tl.zeros((owned, head_width), tl.float32)
    dv_sum = tl.zeros((owned, value_width), tl.float32)
    for step in range(blocks * layout.group):  # one loop over all heads keeps the pipeline full
        head = work.head * layout.group + step // blocks
        first = band.some.begin + step % blocks * streamed
        top, steps = sequence.q.start + first, tl.arange(0, streamed)
        block = Place(sequence.q.entry, top + steps, head, steps < band.some.end - first)
        q, dout = load(saved.q, block, head_width), load(saved.dout, block, value_width)
        index = statistic(Place(block.entry, top, head, True), scoring.heads, layout.queries.rows)
        lse = tl.load(saved.lse + index + steps, block.exists, 0.0)[None, :]
        pairs = Pairs(sequence, head, (first + steps)[None, :], keys[:, None])
        weights, damped = recompute(scoring, pairs, tl.dot(k, tl.trans(q)), lse, band, first)
        if dv is not None:
            dv_sum = tl.dot(drop(scoring, pairs, weights).to(q.dtype), dout, dv_sum)
        if dk is not None:
            delta = tl.load(saved.delta + index + steps, block.exists, 0.0)[None, :]
            dlogits = damped * (drop(scoring, pairs, tl.dot(v, tl.trans(dout))) - delta)
            dk_sum = tl.dot(dlogits.to(q.dtype), q, dk_sum)
    if dk is not None:
        store(dk, rows, dk_sum * scoring.scale)
    if dv is not None:
        store(dv, rows, dv_sum)
