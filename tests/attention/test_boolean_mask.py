"""A boolean `attn_bias`, which the native kernels turn into a block mask within the call."""

import random
from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import assert_same_forward, assert_same_training, attention
from tests.attention.marks import sampled, sampled_product
from tests.attention.test_block_mask import patchy
from tests.attention.test_dense import compare, make, with_lse
from tests.attention.test_dropout import keeping, seeded

pytestmark = pytest.mark.beyond_turing

RULES = {
    "window": lambda i, j: (j <= i) & (i - j < 100),
    "documents": lambda i, j: i // 170 == j // 170,
    "two ends": lambda i, j: (j < 20) | (j > 400) | (i == j),
    "blind blocks": lambda i, j: (i >= 256) & (j < 130),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("queries", "keys", "dim"), [(512, 512, 64), (300, 555, 128), (385, 200, 256)]
)
def test_usual_masks(on, rule, queries, keys, dim):
    i, j = torch.arange(queries, device=on.device)[:, None], torch.arange(keys, device=on.device)
    keep = torch.stack((RULES[rule](i, j), j <= i))[:, None]
    compare(make(on, queries, keys, dim=dim), attn_bias=keep)


@pytest.mark.parametrize(("dim", "heads"), sampled_product([(64, 120), (2, 4)], (64, 2), (120, 4)))
@pytest.mark.parametrize("rows", [1, 300], ids=["padding", "patches"])
def test_long_keys_fuse_the_backward_pass(on, rows, dim, heads):
    keep = patchy((2, 2 if heads == 2 else 1, rows, 1100), on.device)
    compare(make(on, 300, 1100, heads, dim=dim), attn_bias=keep, causal=heads == 4)
    assert on.family != "hopper" or "masked_backward_fused" in on.kernels[-1].name


@pytest.mark.parametrize("seed", sampled(range(24), 0, 1, 2, 3))
def test_random_shapes_with_one_more_feature(on, seed):
    rng = random.Random(seed)
    queries, keys = rng.choice((17, 129, rng.randint(20, 300))), rng.randint(129, 600)
    heads, dim = rng.choice((2, 4, 6)), rng.choice((32, 64, 80, 128))
    inputs = make(
        on, queries, keys, heads, dim=dim, dtype=rng.choice((torch.bfloat16, torch.float16))
    )
    keep = patchy([rng.choice((1, n, n, n)) for n in (2, heads, queries, keys)], on.device)
    options = rng.choice(({}, {"causal": True}, {"window_size": (150, 20)}))
    options |= {"attn_bias": keep.mT.contiguous().mT if rng.random() < 0.2 else keep}
    options |= {"softcap": 3.0} if seed % 4 == 1 else {}
    call, define = (
        partial(with_lse, deterministic=seed % 4 == 2, **options),
        partial(attention, **options),
    )
    if seed % 4 == 3:
        call = partial(seeded, flash_attn_func, dropout_p=0.3, **options)
        define = partial(define, reweigh=keeping(call(**inputs)[2], 0.3))
    assert_same_training(inputs, call, define)


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("dim", sampled([64, 128, 256, 512], 128))
def test_hidden_blocks_are_not_visited(on, dim):
    """If they were, their weights of zero would meet a NaN."""
    if on.family not in ("hopper", "portable", "portable-99k"):
        pytest.skip("only the native kernels skip the blocks of a mask that is not prepared")
    inputs = make(on, 140, 600, heads=2, dim=dim, batch=1)
    keep = on.randn(140, 600) > -1
    keep[:, 128:384] = False
    spoiled = {name: x.clone() for name, x in inputs.items()}
    spoiled["k"][:, 128:384] = spoiled["v"][:, 128:384] = torch.nan
    results = []
    for given in (inputs, spoiled):
        leaves = [x.requires_grad_() for x in given.values()]
        out = flash_attn_func(**given, attn_bias=keep, deterministic=True)
        results.append((out, *torch.autograd.grad(out, leaves, inputs["q"].detach())))
    assert all(map(torch.equal, *results))


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("padded", [False, True], ids=["", "left pad"])
@pytest.mark.parametrize(
    ("page", "splits"), [(0, 0), pytest.param(16, 3, marks=pytest.mark.sanitize), (5, 0), (256, 1)]
)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_many_drafts_in_the_cache_call(on, kind, page, splits, padded):
    cache, pads = Cache(on, [1100, 140], page=page, room=1280), [130 * padded, 7 * padded]
    q, keep = on.randn(2, 19, 6, 64), patchy((2 - padded, 1, 19, 1280), on.device)
    bias = keep if kind == "bool" else keep.bfloat16().log()
    places = {"block_table": cache.table if page else None}
    places |= {"cache_leftpad": on.ints(pads)} if padded else {}
    options = {"attn_bias": bias, "num_splits": splits, "return_softmax_lse": True}
    got = flash_attn_with_kvcache(q, cache.k, cache.v, **cache.arguments, **places, **options)
    for b, end in enumerate(cache.used):
        rows, columns = cache.places(b, pads[b], end), bias[b % len(bias), ..., pads[b] : end]
        wanted = attention(q[b], cache.k[rows], cache.v[rows], attn_bias=columns)
        assert_same_forward([result[b] for result in got], wanted)
