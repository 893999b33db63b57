"""Indices that repeat, or name keys that the cache lacks; and the gradient of a sink."""

import math
from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.selfcheck.definition import chosen
from tests.attention.definition import (
    assert_close,
    assert_same_training,
    attention,
    offsets,
    random_indices,
    visible,
)
from tests.attention.marks import sampled_product
from tests.attention.test_indices import BOTH_WAYS, MODELS, choose, make, queries_for

pytestmark = [pytest.mark.beyond_turing, pytest.mark.leaves_hopper]


def assert_repeats_count_alike(inputs, indices, index_block, deterministic=False, **band):
    """Half of each row's entries come again. Both passes must fit one of the two readings."""
    again = indices[..., ::2]
    both = torch.cat([indices, again], -1)
    options = {"indices": both[..., torch.randperm(both.shape[-1])], "index_block": index_block}
    call = partial(
        flash_attn_func, **options, **band, deterministic=deterministic, return_attn_probs=True
    )
    (queries, heads), keys = inputs["q"].shape[1:3], inputs["k"].shape[1]
    doubled = chosen(again, index_block, queries, keys).double() * math.log(2)
    doubled = doubled.repeat_interleave(heads // doubled.shape[1], 1)
    once, twice = (partial(attention, **options, **band, attn_bias=b) for b in (None, doubled))
    lse = call(**inputs)[1]
    define = min(once, twice, key=lambda each: (each(**inputs)[1] - lse).nan_to_num().abs().sum())
    assert_same_training(inputs, call, define)


@pytest.mark.parametrize(
    ("model", "share", "deterministic"),
    sampled_product(
        (["latent", "grouped", "key blocks", "video"], [0.01, 0.037, 0.07, 0.3], [False, True]),
        ("grouped", 0.037, False),
    ),
)
def test_both_passes_count_a_repeat_alike(on, model, share, deterministic):
    """At some of these shares the forward gathers, and the backward takes a mask."""
    lead = 2, queries_for(model)
    options = choose(on, model, lead, 1000, share)
    inputs = make(on, model, lead, (2, 1000))
    assert_repeats_count_alike(inputs, **options, deterministic=deterministic)


@pytest.mark.parametrize("broadcast", [False, True])
def test_repeats_on_both_sides_of_a_window_of_bits(on, broadcast):
    """The native kernels mark 32,768 keys at a time."""
    inputs = make(on, "grouped", (2, 9), (2, 33000))
    indices = 32999 - random_indices((1, 1, 1) if broadcast else (2, 9, 1), 500, 0.9).long()
    indices = indices.to(on.device).expand(2, 9, 1, -1)
    assert_repeats_count_alike(inputs, indices, (1, 1), True, window_size=(450, 0))
    if on.family not in ("reference", "triton"):
        assert "chosen" in on.kernels[-2].name and "masked" in on.kernels[-1].name


def paged(x, page):
    """The pages of one sequence, in order."""
    return x[0, : x.shape[1] // page * page].unflatten(0, (-1, page))


def assert_nan_where(got, wanted, lacking):
    """`lacking` is (heads of the indices, queries)."""
    (out, lse), heads = got, got[0].shape[1]
    lacking = lacking.repeat_interleave(heads // len(lacking), 0)
    assert torch.equal(lse.isnan(), lacking) and out[lacking.T].isnan().all()
    assert_close(out[~lacking.T], wanted[~lacking.T])


@pytest.mark.parametrize(
    ("model", "page", "splits"),
    sampled_product(
        (["latent", "grouped", "odd group", "key blocks", "video"], [1, 48], [0, 3]),
        ("odd group", 48, 3),
    ),
)
@BOTH_WAYS
def test_only_queries_that_name_a_lost_page_are_nan(on, model, page, splits, keys, share):
    """One page is far back. Another is in the causal band of the last queries only."""
    rows, pad, keys = queries_for(model), 48 * (page == 1), keys // 48 * 48 + 2
    inputs = make(on, model, (2, rows), (1, pad + keys + 46))
    options = choose(on, model, (2, rows), keys, share) | {"causal": True}
    (k, v), q = (inputs.pop(name) for name in "kv"), inputs.pop("q")
    table = on.ints([range(k.shape[1] // page)] * 2)
    table[1, (pad + 100) // page], table[1, (pad + keys - 2) // page] = -1, k.shape[1]
    for row, key in enumerate((100, keys - 2)):
        entries, entry = options["indices"][1, -row, -1], key // options["index_block"][1]
        entries[entries == entry] = -1
        entries[row] = entry
    lengths = {"cache_seqlens": pad + keys, "cache_leftpad": on.ints([pad] * 2) if pad else None}
    got = flash_attn_with_kvcache(
        *(q, paged(k, page), paged(v, page)),
        **inputs | options | lengths,
        block_table=table,
        num_splits=splits,
        return_softmax_lse=True,
    )
    k, v = (x[:, pad : pad + keys].expand(2, -1, -1, -1) for x in (k, v))
    wanted = attention(q, k, v, **inputs, **options)[0]
    lost = (table != table[:1]).repeat_interleave(page, 1)[:, pad : pad + keys]
    named = chosen(options["indices"], options["index_block"], rows, keys)
    lacking = (named & visible(rows, keys, on.device, causal=True) & lost[:, None, None]).any(-1)
    assert lacking[1].any()
    for b in range(2):
        assert_nan_where((got[0][b], got[1][b]), wanted[b], lacking[b])


def test_a_lost_page_among_many_entries_of_packed_queries(on):
    lengths, keys = [2, 0, 3], 640
    q, (k, v) = on.randn(6, 8, 64), on.randn(2, 1, keys, 1, 64)
    table = on.ints([range(keys // 16)] * 3)
    table[2, 0] = -1
    indices = torch.stack([torch.randperm(keys - 16)[:600] + 16 for _ in q]).to(on.device)[:, None]
    indices[[0, 3, 5], 0, 599] = 15
    ends = on.ints(offsets(lengths)), on.ints(offsets([keys] * 3))
    out = flash_attn_varlen_func(
        q, paged(k, 16), paged(v, 16), *ends, 3, keys, block_table=table, indices=indices
    )
    assert out[3].isnan().all() and not out[5].any()
    assert_close(out[[0, 1, 2, 4]], attention(q, k[0], v[0], indices=indices)[0][[0, 1, 2, 4]])


@pytest.mark.parametrize("page", [0, 16])
@pytest.mark.parametrize("model", ["latent", "grouped", "key blocks", "video"])
@BOTH_WAYS
def test_a_length_past_the_cache(on, model, page, keys, share):
    """The last two queries could see the missing keys, and the others are right."""
    rows, room = queries_for(model), keys // 16 * 16
    inputs = make(on, model, (1, rows), (1, room + 2))
    options = choose(on, model, (1, rows), room + 2, share) | {"causal": True}
    wanted = attention(**inputs, **options)[0][0]
    stores = [paged(x, page or room) for x in (inputs.pop("k"), inputs.pop("v"))]
    out, lse = flash_attn_with_kvcache(
        inputs.pop("q"),
        *stores,
        **inputs | options,
        cache_seqlens=on.ints([room + 2]),
        block_table=on.ints([range(room // page)]) if page else None,
        return_softmax_lse=True,
    )
    lacking = torch.arange(rows, device=on.device)[None] >= rows - 2
    assert_nan_where((out[0], lse[0]), wanted, lacking)


@pytest.mark.parametrize("model", MODELS)
@BOTH_WAYS
def test_a_sinks_gradient_is_exact_but_for_the_rounding_of_the_output(on, model, keys, share):
    """Its terms may cancel, and leave a sum that is small beside that rounding."""
    lead = 1, queries_for(model)
    inputs, options = make(on, model, lead, (1, keys)), choose(on, model, lead, keys, share)
    sinks = on.randn(inputs["q"].shape[2]).float().requires_grad_()
    out = flash_attn_func(**inputs, **options, s_aux=sinks)
    exact, lse = attention(**inputs, **options, s_aux=sinks.detach())
    dout = torch.randn_like(out)
    (got,) = torch.autograd.grad(out, sinks, dout)
    factors = -(sinks.detach()[:, None] - lse).exp().mT[..., None] * dout
    size = (factors * exact).square().sum((0, 1, 3)).sqrt()
    assert ((got - (factors * out).sum((0, 1, 3))).abs() <= 1e-3 * size).all()
    assert ((got - (factors * exact).sum((0, 1, 3))).abs() <= 2 * 2**-7 * size).all()
