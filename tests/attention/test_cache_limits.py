"""Padded sequences, and lengths and positions that pass the end of a cache or the rotary tables."""

import math
from functools import partial

import flash_attn_interface as fa3
import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import assert_close, attention, visible

assert_equal = partial(torch.testing.assert_close, atol=0, rtol=0, equal_nan=True)
# The decode kernel, the same with split keys, and both for a kernel with tiles of queries.
KERNELS = pytest.mark.parametrize(("rows", "splits"), [(4, 0), (4, 3), (70, 0), (70, 3)])
BANDS = {
    "causal": {"causal": True},
    "full": {},
    "window": {"window_size": (40, 1)},
    "chunks": {"attention_chunk": 106},
}


def assert_right_or_nan(got, wanted, lacking):
    """Of one sequence. `lacking` says which queries need what is not there."""
    assert got[lacking].isnan().all()
    assert_close(got[~lacking], wanted[~lacking], roundings=2)


@KERNELS
@pytest.mark.parametrize("page", [0, 16])
@pytest.mark.parametrize("mark", ["cache_seqlens", "cache_batch_idx"])
def test_padded_sequence_writes_nothing_and_gives_zeros(on, mark, page, rows, splits):
    cache, q = Cache(on, [300], page=page), on.randn(2, rows, 4, 64)
    k, v = on.randn(2, 2, rows, 2, 64)
    tables = torch.ones(500, 8, device=on.device), torch.zeros(500, 8, device=on.device)
    wanted = cache.k.clone(), cache.v.clone()
    places = cache.places(0, 300, 300 + rows)
    wanted[0][places], wanted[1][places] = k[0], v[0]
    arguments = {"cache_seqlens": on.ints([300, 5]), "cache_batch_idx": on.ints([0, 0])}
    arguments[mark][1] = -1
    out, lse = flash_attn_with_kvcache(
        *(q, cache.k, cache.v, k, v, *tables),
        **arguments,
        block_table=cache.table if page else None,
        causal=True,
        num_splits=splits,
        return_softmax_lse=True,
    )
    assert_equal((cache.k, cache.v), wanted)
    assert_close(out[:1], cache.attend_batch(q[:1], rows, causal=True)[0])
    assert not out[1].any() and (lse[1] == math.inf).all()


@pytest.mark.parametrize("batch", [1, 2])
def test_padded_sequence_with_a_cache_row_of_its_own(on, batch):
    """Here the decode kernel appends."""
    caches, new = on.randn(2, batch, 16, 2, 64), on.randn(batch, 4, 2, 64)
    wanted = caches.clone()
    out = flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=on.ints([-1] * batch))
    assert torch.equal(caches, wanted) and not out.any()


@pytest.mark.sanitize
@KERNELS
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("limit", ["rows", "table", "pages", "small pages"])
def test_append_past_the_cache_spoils_only_the_queries_that_need_it(on, limit, band, rows, splits):
    """The cache ends at row 320, two before the end of the first sequence's new rows."""
    page = {"rows": 0, "small pages": 1}.get(limit, 16)
    cache = Cache(on, [322 - rows, 100], page=page, room=400 if "pages" in limit else 320)
    q, (k, v) = on.randn(2, rows, 4, 64), on.randn(2, 2, rows, 2, 64)
    table = cache.table.clone() if page else None
    if "pages" in limit:
        table[0, 320 // page :] = -1
    old = [cache.places(b, 0, used) for b, used in enumerate(cache.used)]
    whole = [
        (torch.cat([cache.k[at], k[b]]), torch.cat([cache.v[at], v[b]])) for b, at in enumerate(old)
    ]
    out = fa3.flash_attn_with_kvcache(
        *(q, cache.k, cache.v, k, v),
        **cache.arguments,
        page_table=table,
        num_splits=splits,
        **BANDS[band],
    )
    wanted = [attention(q[b], *whole[b], **BANDS[band])[0] for b in range(2)]
    lacking = visible(rows, 322, on.device, **BANDS[band])[:, 320:].any(1)
    assert_right_or_nan(out[0], wanted[0], lacking)
    assert_close(out[1], wanted[1])
    assert_equal(cache.v[cache.places(0, 0, 320)], whole[0][1][:320])
    assert cache.v.isfinite().all(-1).sum() == 2 * (320 + 100 + rows)


@pytest.mark.parametrize("rows", [4, 70])
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        pytest.param("bias", marks=[pytest.mark.leaves_hopper, pytest.mark.beyond_turing]),
        pytest.param("wide", marks=pytest.mark.beyond_turing),
    ],
)
def test_length_past_the_cache(on, kind, rows):
    dim = 512 if kind == "wide" else 64
    q, (k, v) = on.randn(1, rows, 2, dim), on.randn(2, 1, 322, 2, dim)
    bias = on.randn(322) if kind == "bias" else None
    out = flash_attn_with_kvcache(
        *(q, k[:, :320], v[:, :320]),
        cache_seqlens=on.ints([322]),
        causal=True,
        attn_bias=None if bias is None else bias[:320],
    )
    wanted = attention(q, k, v, causal=True, attn_bias=bias)[0]
    assert_right_or_nan(out[0], wanted[0], torch.arange(rows, device=on.device) >= rows - 2)


@pytest.mark.parametrize(
    ("rows", "splits"), [(4, 0), (4, 3), (70, 0), pytest.param(70, 3, marks=pytest.mark.sanitize)]
)
@pytest.mark.parametrize(
    ("kind", "page", "number"),
    [
        ("plain", 16, -1),
        ("plain", 1, 2**30),
        pytest.param("fp8", 16, 2**30, marks=pytest.mark.beyond_turing),
        pytest.param("latent", 16, -1, marks=pytest.mark.beyond_turing),
    ],
)
def test_page_that_does_not_exist_spoils_the_queries_that_see_it(
    on, kind, page, number, rows, splits
):
    """It holds key 320 of 322. In the second sequence it holds an early key, which all see."""
    dim, value_dim = (64, 512) if kind == "latent" else (128, 128)
    q, count = on.randn(3, rows, 2, dim), 336 // page
    k, v = (on.randn(count, page, 1, width) for width in (dim, value_dim))
    options = {"qv": on.randn(3, rows, 2, 512) / 2} if kind == "latent" else {}
    if kind == "fp8":
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    table = on.ints([range(count)] * 3)
    table[0, 320 // page] = table[1, 40 // page] = number
    out = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=322, block_table=table, causal=True, num_splits=splits, **options
    )
    keys = (x.double().flatten(0, 1)[:322].expand(3, -1, -1, -1) for x in (k, v))
    wanted = attention(q, *keys, causal=True, **options)[0]
    assert_right_or_nan(out[0], wanted[0], torch.arange(rows, device=on.device) >= rows - 2)
    assert out[1].isnan().all()
    assert_close(out[2], wanted[2])


@pytest.mark.beyond_turing
@pytest.mark.leaves_hopper
@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize("rows", [3, pytest.param(70, marks=pytest.mark.sanitize)])
@pytest.mark.parametrize(
    ("dtype", "heads"), [(torch.bool, 1), (torch.float32, 2), (torch.bfloat16, 2), (torch.half, 1)]
)
def test_a_bias_decides_who_sees_a_page_that_does_not_exist(on, page, rows, dtype, heads):
    """Keys 32 to 47 and 304 to 319 have no pages. The bias shows one to a few queries."""
    half, count = torch.half if dtype is torch.half else torch.bfloat16, 336 // page
    q, (k, v) = on.randn(2, rows, 2, 128, dtype=half), on.randn(2, count, page, 1, 128, dtype=half)
    table = on.ints([range(count)] * 2)
    shown = torch.ones(2, heads, rows, 336, dtype=torch.bool, device=on.device)
    for first, number in (32, -1), (304, count):
        table[:, first // page : (first + 16) // page] = number
        shown[..., first : first + 16] = False
    hidden = shown.clone()
    shown[1, -1, 1, 47] = shown[1, 0, -1, 304] = True
    shown[0, 0, 0, 319] = rows > 3  # which the causal mask then hides

    def as_bias(mask):
        return mask if dtype is torch.bool else mask.to(dtype).log()

    out = flash_attn_with_kvcache(
        q, k, v, cache_seqlens=322, block_table=table, causal=True, attn_bias=as_bias(shown)
    )
    keys = (x.double().flatten(0, 1)[:322].expand(2, -1, -1, -1) for x in (k, v))
    wanted = attention(q, *keys, causal=True, attn_bias=as_bias(hidden)[..., :322])[0]
    spoiled = torch.zeros(2, rows, heads, dtype=torch.bool, device=on.device)
    spoiled[1, 1, -1] = spoiled[1, -1, 0] = True
    assert_right_or_nan(
        out.flatten(0, 2), wanted.flatten(0, 2), spoiled.expand(-1, -1, 2).flatten()
    )


@pytest.mark.beyond_turing
@pytest.mark.leaves_hopper
@pytest.mark.parametrize(
    ("hider", "rows", "page", "dim"),
    [
        *(("mask", rows, page, 128) for rows in (1, 70) for page in (1, 16)),
        *(("bias", rows, 16, 64) for rows in (1, 70)),
        ("mask", 70, 16, 512),
        ("mask", 1, 16, 100),
        ("tokens", 1, 16, 128),
        ("tokens", 70, 16, 128),
        ("blocks", 1, 64, 128),
        ("blocks", 130, 16, 128),
    ],
)
@pytest.mark.parametrize("keys", [128, 384])
def test_nothing_is_read_for_a_hidden_page_that_does_not_exist(on, hider, rows, page, dim, keys):
    """Keys 64 to 127 have no pages. The first and the last page of the pool are not finite."""
    q, (k, v) = on.randn(1, rows, 2, dim), on.randn(2, (keys - 64) // page + 2, page, 1, dim)
    k[0] = v[0] = k[-1] = v[-1] = math.nan
    pages, gap = list(range(1, len(k) - 1)), 64 // page
    table = on.ints([pages[:gap] + [len(k), -1] * (gap // 2) + [-1] * (gap % 2) + pages[gap:]])
    keep = torch.arange(keys, device=on.device) // 64 != 1
    named = (keep[::64] if hider == "blocks" else keep).nonzero().flatten().expand(1, rows, 1, -1)
    hiding = {
        "mask": {"attn_bias": keep},
        "bias": {"attn_bias": keep.float().log()},
        "tokens": {"indices": named},
        "blocks": {"indices": named, "index_block": (1, 64)},
    }[hider]
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=keys, block_table=table, **hiding)
    assert_close(out, attention(q, *(x[None, 1:-1].flatten(1, 2) for x in (k, v)))[0])


def test_offsets_past_the_page_table(on):
    q, (k, v) = on.randn(70, 2, 64), on.randn(2, 21, 16, 2, 64)
    offsets, table = (on.ints([0, 70]), on.ints([0, 322])), on.ints([range(20)])
    out = flash_attn_varlen_func(q, k, v, *offsets, 70, 320, causal=True, block_table=table)
    wanted = attention(q, k.flatten(0, 1)[:322], v.flatten(0, 1)[:322], causal=True)[0]
    assert_right_or_nan(out, wanted, torch.arange(70, device=on.device) >= 68)


@pytest.mark.parametrize("rows", [1, 70])
def test_batch_index_past_the_cache(on, rows):
    caches, new = on.randn(2, 2, 300, 2, 64), on.randn(1, rows, 2, 64)
    wanted = caches.clone()
    out = flash_attn_with_kvcache(
        new, *caches, new, new, cache_seqlens=on.ints([200]), cache_batch_idx=on.ints([2])
    )
    assert torch.equal(caches, wanted) and out.isnan().all()


@KERNELS
def test_positions_past_the_rotary_tables(on, rows, splits):
    caches, q = on.randn(2, 1, 400, 2, 64), on.randn(1, rows, 4, 64)
    new, angles = on.randn(2, 1, rows, 2, 64), on.randn(400, 16, dtype=torch.float32)

    def step(stores, positions, length, *more):
        tables = (angles[:positions].cos(), angles[:positions].sin()) if more else ()
        return flash_attn_with_kvcache(
            q,
            *stores,
            *more,
            *tables,
            cache_seqlens=on.ints([length]),
            causal=True,
            num_splits=splits,
        )[0]

    wanted = step(caches.clone(), 400, 322 - rows, *new)
    lacking = torch.arange(rows, device=on.device) >= rows - 2
    assert_right_or_nan(step(caches, 320, 322 - rows, *new), wanted, lacking)
    assert step(caches, 320, 322)[lacking].isnan().all(), "a later call reads those keys"
