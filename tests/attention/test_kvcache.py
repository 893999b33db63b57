import math
from functools import partial

import flash_attn_interface as fa3
import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import (
    apply_rope,
    assert_close,
    assert_same_forward,
    attention,
    offsets,
)
from tests.attention.marks import sampled

RAGGED = [700, 0, 1, 129, 2100]
with_lse = partial(flash_attn_with_kvcache, return_softmax_lse=True)


@pytest.mark.parametrize(("queries", "splits"), [(1, 0), (1, 7), (3, 1), (150, 0), (150, 3)])
@pytest.mark.parametrize("page", sampled([0, 1, 16, 48, 256], 48))
def test_ragged_batches(on, page, queries, splits):
    cache, q = Cache(on, RAGGED, 128, page), on.randn(5, queries, 8, 128)
    table = cache.pages() if page else None
    got = with_lse(
        q, cache.k, cache.v, **cache.arguments, block_table=table, causal=True, num_splits=splits
    )
    assert_same_forward(got, cache.attend_batch(q, causal=True))


@pytest.mark.parametrize(("dim", "heads"), [(24, 2), (59, 14), (96, 6), (192, 32), (256, 80)])
def test_head_sizes_and_groups(on, dim, heads):
    cache, q = Cache(on, [500, 33], dim), on.randn(2, 1, heads, dim)
    assert_same_forward(with_lse(q, cache.k, cache.v, **cache.arguments), cache.attend_batch(q))


@pytest.mark.parametrize("splits", [1, 4, 500])
@pytest.mark.parametrize(
    "feature",
    ["window", "softcap", pytest.param("alibi", marks=pytest.mark.leaves_hopper), "sinks"],
)
def test_features_with_splits(on, feature, splits):
    options = {
        "window": {"window_size": (300, 0)},
        "softcap": {"softcap": 3.0},
        "alibi": {"alibi_slopes": torch.rand(8, device=on.device) / 50},
        "sinks": {"s_aux": on.randn(8) + 4},
    }[feature]
    cache, q = Cache(on, RAGGED), on.randn(5, 2, 8, 64)
    got = with_lse(q, cache.k, cache.v, **cache.arguments, num_splits=splits, **options)
    assert_same_forward(got, cache.attend_batch(q, **options))


@pytest.mark.parametrize("splits", sampled([2, 11, 70], 11))
@pytest.mark.parametrize("shape", sampled([(1, 8), (3, 72), (16, 128)], (3, 72)), ids=str)
def test_any_number_of_parts_is_merged(on, shape, splits):
    """The merge spreads its lanes over parts and columns, as their numbers and the rows' allow."""
    cache, q = Cache(on, [9000, 5], shape[1], kv_heads=1), on.randn(2, 1, *shape) * 2
    got = with_lse(q, cache.k, cache.v, **cache.arguments, num_splits=splits)
    assert_same_forward(got, cache.attend_batch(q))


@pytest.mark.parametrize("page", sampled([0, 16], 0))
@pytest.mark.parametrize(("rows", "dim"), [(1, 128), (40, 64), (3, 20)])
def test_append_writes_only_the_new_rows(on, page, rows, dim):
    cache, q = Cache(on, [15, 0, 300], dim, page), on.randn(3, rows, 4, dim)
    k, v = on.randn(2, 3, rows, 2, dim)
    wanted = cache.k.clone(), cache.v.clone()
    for b, start in enumerate(cache.used):
        places = cache.places(b, start, start + rows)
        wanted[0][places], wanted[1][places] = k[b], v[b]
    table = cache.pages(rows) if page else None
    got = with_lse(q, cache.k, cache.v, k, v, **cache.arguments, block_table=table, causal=True)
    torch.testing.assert_close((cache.k, cache.v), wanted, atol=0, rtol=0, equal_nan=True)
    assert cache.arguments["cache_seqlens"].tolist() == cache.used
    assert_same_forward(got, cache.attend_batch(q, rows, causal=True))


@pytest.mark.parametrize("causal", sampled([False, True], True), ids=["still", "moving"])
@pytest.mark.parametrize(
    ("interleaved", "columns", "dtype"),
    [(True, 32, torch.bfloat16), (False, 16, torch.bfloat16), (False, 5, torch.float32)],
)
def test_rotary(on, interleaved, columns, dtype, causal):
    cache, q, (k, v) = Cache(on, [7, 150]), on.randn(2, 5, 4, 64), on.randn(2, 2, 5, 2, 64)
    angles, original = on.randn(400, columns, dtype=torch.float32) * 3, q.clone()
    tables = angles.cos().to(dtype), angles.sin().to(dtype)
    options = {"causal": causal, "rotary_interleaved": interleaved}
    out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, *tables, **cache.arguments, **options)
    first, steps = on.ints(cache.used)[:, None], torch.arange(5, device=on.device)
    written = torch.stack([cache.k[b, n : n + 5] for b, n in enumerate(cache.used)])
    assert_close(written, apply_rope(k, *tables, first + steps, interleaved), "k")
    rotated = apply_rope(q, *tables, first + steps * causal, interleaved).to(q.dtype)
    assert_close(out, cache.attend_batch(rotated, 5, causal=causal)[0], roundings=2)
    assert torch.equal(q, original)


@pytest.mark.sanitize
@pytest.mark.parametrize("queries", [1, 140])
def test_left_pad_and_batch_index(on, queries):
    cache, q, pads = Cache(on, [300, 40, 200]), on.randn(3, queries, 4, 64), [131, 40, 0]
    for b, pad in enumerate(pads):
        cache.k[b, :pad] = cache.v[b, :pad] = math.nan
    order = [2, 0, 1]
    got = with_lse(
        q[order],
        cache.k,
        cache.v,
        cache_seqlens=on.ints(cache.used)[order],
        cache_batch_idx=on.ints(order).long(),
        cache_leftpad=on.ints(pads)[order],
        causal=True,
    )
    assert_same_forward(got, [t[order] for t in cache.attend_batch(q, pads=pads, causal=True)])


@pytest.mark.parametrize("length", [None, 50, torch.tensor(50)], ids=["all", "int", "0-d"])
def test_one_length_for_all(on, length):
    q, (k, v) = on.randn(2, 1, 4, 64), on.randn(2, 2, 90, 2, 64)
    given = length.to(on.device) if torch.is_tensor(length) else length
    wanted = attention(q, k[:, :length], v[:, :length])
    assert_same_forward(with_lse(q, k, v, cache_seqlens=given), wanted)


def test_cache_with_more_rows_than_the_batch(on):
    q, (k, v) = on.randn(2, 1, 4, 64), on.randn(2, 5, 90, 2, 64)
    assert_same_forward(with_lse(q, k, v, cache_seqlens=90), attention(q, k[:2], v[:2]))


def test_append_of_no_rows(on):
    cache, q, none = Cache(on, [9, 70]), on.randn(2, 1, 4, 64), on.randn(2, 0, 2, 64)
    got = with_lse(q, cache.k, cache.v, none, none, **cache.arguments)
    assert_same_forward(got, cache.attend_batch(q))


@pytest.mark.parametrize("page", sampled([1, 16, 48, 256], 1))
def test_paged_prefill(on, page):
    cache, lengths = Cache(on, [300, 20, 515], 128, page), [130, 20, 1]
    q, cu_q, cu_k = on.randn(151, 4, 128), on.ints(offsets(lengths)), on.ints(offsets(cache.used))
    out = flash_attn_varlen_func(
        q, cache.k, cache.v, cu_q, cu_k, 130, 515, causal=True, block_table=cache.pages()
    )
    assert_close(out, torch.cat([o for o, _ in cache.attend(q.split(lengths), causal=True)]))


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "splits"), [(1, 0), (3, 1), (2, 5), (150, 0)])
@pytest.mark.parametrize("page", [1, 16, 48])
@pytest.mark.parametrize("mask", ["window", "chunk"])
def test_freed_pages_are_not_read(on, mask, page, queries, splits):
    """Servers free the pages that have left a window: those hold anything, or are listed as -1."""
    cache, q = Cache(on, [2048, 700, 1333], 128, page), on.randn(3, queries, 8, 128)
    options = {"window_size": (301, 0)} if mask == "window" else {"attention_chunk": 301}
    wanted, table = cache.attend_batch(q, causal=True, **options)[0], cache.pages()
    for b, length in enumerate(cache.used):
        first = length - queries
        freed = (first - 301 if mask == "window" else first // 301 * 301) // page
        pages = table[b, :freed].long()
        cache.k[pages] = cache.v[pages] = math.nan
        table[b, : freed * (b % 2)] = -1
    # A page number out of range is read as page 0.
    k, v = (torch.cat([torch.full_like(x[:1], math.nan), x]) for x in (cache.k, cache.v))
    out = fa3.flash_attn_with_kvcache(
        *(q, k, v),
        **cache.arguments,
        page_table=table + (table >= 0),
        causal=True,
        num_splits=splits,
        **options,
    )
    assert_close(out, wanted)


@pytest.mark.parametrize("queries", [1, 140])
def test_paged_call_with_offsets_in_a_fixed_buffer(on, queries):
    cache, q = Cache(on, [300, 515, 0, 0], 128, 16), on.randn(2 * queries + 5, 4, 128)
    cu_q, cu_k = on.ints([0, queries, 2 * queries, 0, 0]), on.ints([0, 300, 815, 0, 0])
    out = flash_attn_varlen_func(
        q, cache.k, cache.v, cu_q, cu_k, queries, 515, causal=True, block_table=cache.pages()
    )
    wanted = [o for o, _ in cache.attend(q[:-5].split(queries), causal=True)]
    assert_close(out, torch.cat([*wanted, torch.zeros_like(q[-5:])]))
