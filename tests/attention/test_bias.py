"""`attn_bias`, and the older functions that call it `bias`."""

import math
import random
from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_triton, flash_attn_with_kvcache, prepare_mask
from tests.attention.caches import Cache
from tests.attention.definition import (
    assert_close,
    assert_same_forward,
    assert_same_training,
    attention,
)
from tests.attention.marks import sampled
from tests.attention.test_block_mask import patchy
from tests.attention.test_dense import compare, make, with_lse
from tests.attention.test_dropout import keeping, seeded
from tests.attention.test_runtime import capture

pytestmark = pytest.mark.beyond_turing

SHAPES = [(2, 4, 200, 333), (4, 200, 333), (2, 1, 200, 333), (2, 1, 1, 333), (333,)]


def with_holes(on, shape, dtype=torch.bfloat16):
    return on.randn(*shape, dtype=dtype).masked_fill(on.randn(*shape) > 1, -math.inf)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bias_and_its_gradient(on, shape):
    compare(make(on) | {"attn_bias": with_holes(on, shape)}, s_aux=on.randn(4) + 5)


LAYOUTS = {
    "aligned rows": lambda on: with_holes(on, (4, 200, 336))[..., :333],
    "odd rows": lambda on: with_holes(on, (4, 200, 333)),
    "transposed": lambda on: with_holes(on, (2, 1, 333, 200), torch.float32).mT,
    "overlapping rows": lambda on: on.randn(4, 532).as_strided((4, 200, 333), (532, 1, 1)),
    "one key": lambda on: with_holes(on, (4, 200, 1)),
}


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("layout", sampled(LAYOUTS, "odd rows"))
def test_any_layout(on, layout):
    """With a sink, even a bias that is the same for all keys has a gradient."""
    compare(make(on) | {"attn_bias": LAYOUTS[layout](on)}, s_aux=on.randn(4) + 8)


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("shape", sampled([(3, 30, 27), (1, 1, 27)], (3, 30, 27)), ids=str)
def test_gradient_of_a_small_bias_that_many_sequences_share(on, shape):
    inputs = make(on, 30, 27, heads=3, kv_heads=3, dim=32, batch=37)
    compare(inputs | {"attn_bias": with_holes(on, shape)})


@pytest.mark.parametrize("seed", sampled(range(16), 0, 1, 2, 3))
def test_random_masks_with_plain_scores(on, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice((least, 64, 129, rng.randint(17, 600))) for least in (1, 17))
    heads, dtype = rng.choice((2, 6)), rng.choice((torch.bfloat16, torch.float16))
    inputs = make(on, queries, keys, heads, dim=rng.choice((32, 64, 80, 128)), dtype=dtype)
    shape = (*(rng.choice((1, n, n)) for n in (2, heads, queries)), keys)
    options = rng.choice(({}, {"causal": True}, {"window_size": (150, 20)})).copy()
    if seed % 4 == 0:
        options["attn_bias"] = on.randn(*shape) > 0
    elif seed % 4 < 3:
        inputs["attn_bias"] = with_holes(on, shape, (dtype, torch.float32)[seed % 2])
    keep = patchy(shape, on.device) if seed % 4 == 3 or rng.random() < 0.4 else None
    call = partial(with_lse, block_mask=None if keep is None else prepare_mask(keep), **options)
    assert_same_training(inputs, call, partial(attention, keep=keep, **options))


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("dim", [32, 128, 256])
def test_float32_bias_with_a_window_and_softcap(on, dim):
    inputs = make(on, dim=dim) | {"attn_bias": with_holes(on, (4, 333, 200), torch.float32).mT}
    compare(inputs, through_lse=True, window_size=(150, 20), softcap=5.0)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_rows_with_every_key_hidden(on, kind):
    keep = on.randn(2, 1, 200, 333) > 0
    keep[:, :, ::3] = keep[0, :, 128:] = False
    compare(make(on), attn_bias=keep if kind == "bool" else keep.bfloat16().log(), causal=True)


def test_most_negative_float_hides_keys(on):
    """As in the masks that transformers makes."""
    bias = torch.finfo(torch.bfloat16).min * (on.randn(2, 1, 1, 333) > 0).bfloat16()
    bias[1, ..., :200] = torch.finfo(torch.bfloat16).min
    compare(make(on), attn_bias=bias)


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("lengths", sampled([(200, 333), (60, 50), (60, 100)], (60, 50)), ids=str)
def test_rows_with_the_most_negative_float_on_every_key(on, lengths):
    """Those of a left pad in transformers. As in PyTorch, all of their keys weigh the same."""
    bias = torch.full((2, 1, *lengths), torch.finfo(torch.bfloat16).min, device=on.device).triu(-40)
    # The native kernels work in base 2, where the most negative float is an LSE of -2.36e38.
    lowest = -math.inf if on.family in ("reference", "triton") else -2.3e38

    def with_floor(function, **inputs):
        out, lse = function(**inputs)[:2]
        return out, lse.clamp(min=lowest)

    calls = partial(with_floor, with_lse), partial(with_floor, attention)
    assert_same_training(make(on, *lengths) | {"attn_bias": bias.bfloat16()}, *calls)


def test_dropout(on):
    inputs = make(on) | {"attn_bias": on.randn(4, 200, 333)}
    call = partial(seeded, flash_attn_func, dropout_p=0.3)
    assert_same_training(inputs, call, partial(attention, reweigh=keeping(call(**inputs)[2], 0.3)))


@pytest.mark.leaves_hopper
def test_gradient_repeats_exactly_when_only_the_bias_is_learnt(on):
    inputs, bias = make(on, 70, 90, batch=33), on.randn(4, 70, 90).requires_grad_()
    outs = (flash_attn_func(**inputs, attn_bias=bias, deterministic=True) for _ in range(2))
    assert torch.equal(*(torch.autograd.grad(out, bias, inputs["q"])[0] for out in outs))


@pytest.mark.leaves_hopper
@pytest.mark.parametrize(("page", "splits"), [(0, 1), (0, 3), (16, 0)])
def test_tree_of_drafts_in_the_cache_call(on, page, splits):
    cache, pads = Cache(on, [300, 40], page=page, room=352), [7, 0]
    q, (k, v) = on.randn(2, 5, 4, 64), on.randn(2, 2, 5, 2, 64)
    ancestors = [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 0, 1, 0, 0],
        [1, 1, 0, 1, 0],
        [1, 0, 1, 0, 1],
    ]
    keep = torch.ones(2, 1, 5, 352, dtype=torch.bool, device=on.device)
    for b, start in enumerate(cache.used):
        keep[b, 0, :, start : start + 5] = on.ints(ancestors)
    places = {"block_table": cache.table if page else None, "cache_leftpad": on.ints(pads)}
    options = {"attn_bias": keep, "num_splits": splits, "return_softmax_lse": True}
    got = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments, **places, **options)
    for b, start in enumerate(cache.used):
        rows, columns = cache.places(b, pads[b], start + 5), keep[b, ..., pads[b] : start + 5]
        wanted = attention(q[b], cache.k[rows], cache.v[rows], attn_bias=columns)
        assert_same_forward([result[b] for result in got], wanted)


def test_older_functions(on):
    qkv, bias = on.randn(2, 90, 3, 2, 64), on.randn(1, 2, 1, 90)
    (q, k, v), options = qkv.unbind(2), (bias, True, 0.2)
    wanted = attention(q, k, v, attn_bias=bias, causal=True, softmax_scale=0.2)[0]
    assert_close(flash_attn_triton.flash_attn_func(q, k, v, *options), wanted)
    assert_close(flash_attn_triton.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options), wanted)
    assert_close(flash_attn_triton.flash_attn_qkvpacked_func(qkv, *options), wanted)


@pytest.mark.real_gpu
def test_graph_follows_the_bias_and_never_expands_it(on_gpu):
    inputs, bias = make(on_gpu, 2048, 2048), on_gpu.randn(2048).requires_grad_()

    def step():
        out = flash_attn_func(**inputs, attn_bias=bias)
        return out.detach(), *torch.autograd.grad(out, bias, inputs["q"])

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    graph, (out, _) = capture(step)
    expanded = inputs["q"][..., 0].numel() * bias.nbytes
    assert torch.cuda.max_memory_allocated() - before < expanded / 2
    bias.data.neg_()
    graph.replay()
    assert_close(out, attention(**inputs, attn_bias=bias)[0])


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("splits", [0, 3, 7])
@pytest.mark.parametrize("value", [-1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_hugely_negative_row_attends_equally_over_split_keys(on, value, splits):
    """The parts differ in length, so they must not weigh the same."""
    q, k = on.randn(1, 1, 2, 64), on.randn(1, 1100, 2, 64)
    v = torch.linspace(0, 1, 1100, device=on.device)[:, None, None].expand_as(k).to(k.dtype)
    bias = torch.full((1100,), value, device=on.device)
    out = flash_attn_with_kvcache(q, k, v, attn_bias=bias, num_splits=splits)
    assert_close(out, v.double().mean(1, keepdim=True))
