"""Hopper's kernels for indices, on seeded calls that no other kernel would take from them."""

import random
from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.conftest import serve_with
from tests.attention.definition import (
    assert_same_forward,
    assert_same_training,
    attention,
    offsets,
    packed_attention,
    random_indices,
    rows_of,
)
from tests.attention.marks import sampled

pytestmark = pytest.mark.gpu

FP8 = torch.float8_e4m3fn
DTYPES = (torch.bfloat16, torch.float16)
# Where the two are equal, k is v.
WIDE_SIZES = [(64, 512), (512, 512), (32, 320), (272, 272)]
NARROW_SIZES = [(128, 128), (64, 64), (80, 96), (40, 16)]


@pytest.fixture(params=["hopper"])
def on(request):
    yield from serve_with(request.param, request)


def assert_ran(on, kind):
    assert all(f"chosen_{kind}" in kernel.name for kernel in on.kernels), on.kernels


def make(on, q_lead, k_lead, heads, sizes, dtype):
    """`heads` are those of the queries and of the keys."""
    shapes = {"q": (*q_lead, heads[0], sizes[0]), "k": (*k_lead, heads[1], sizes[0])}
    if sizes[0] <= 128:
        shapes["v"] = (*k_lead, heads[1], sizes[1])
    if sizes[0] < 256 < sizes[1]:
        shapes["qv"] = (*q_lead, heads[0], sizes[1])
    return {name: on.randn(*shape, dtype=dtype) for name, shape in shapes.items()}


def with_k_as_v(function):
    return lambda q, k, v=None, **more: function(q, k, k if v is None else v, **more)


def choose_heads(rng, groups):
    kv_heads = rng.choice((1, 2))
    return kv_heads * rng.choice(groups), kv_heads


def choose(on, rng, lead, keys, block, share, most_padding=0):
    """Indices, perhaps with an indexer's padding at the end of each row, and a band."""
    indices = random_indices(lead, -(-keys // block[1]), share)
    indices = torch.nn.functional.pad(indices, (0, rng.randint(0, most_padding)), value=-1)
    band = rng.choice(({}, {"causal": True}, {"window_size": (keys // 2, 9)}))
    indices = indices.to(on.device, rng.choice((torch.int32, torch.int64)))
    return {"indices": indices, "index_block": block, **band}


@pytest.mark.parametrize("seed", sampled(range(24), 0, 1))
def test_latent_packed_training(on, seed):
    """A hint that is too small leaves some sequences whole, while the others are split."""
    rng = random.Random(seed)
    heads = choose_heads(rng, (1, 16, 64, 70, 128))
    q_lengths = [rng.randint(0, 2), rng.randint(1, 3)]
    k_lengths = [rng.randint(0, 90), rng.randint(200, 500)]
    rows, block = sum(q_lengths) + 1, (1, rng.choice((1, 1, 8, 128)))
    inputs = make(
        on, (rows,), (sum(k_lengths) + 1,), heads, WIDE_SIZES[seed % 4], rng.choice(DTYPES)
    )
    options = choose(on, rng, (rows, heads[1]), k_lengths[1], block, 0.7, most_padding=200)
    ends = [on.ints(offsets(lengths)) for lengths in (q_lengths, k_lengths)]

    def call(q, k, v, **more):
        hints = rng.choice((1, 3)), 500
        return flash_attn_varlen_func(
            q, k, v, *ends, *hints, **more, **options, return_attn_probs=True
        )

    slices = {"q_rows": rows_of(q_lengths), "k_rows": rows_of(k_lengths)}
    define = partial(packed_attention, **slices, **options)
    assert_same_training(inputs, with_k_as_v(call), with_k_as_v(define))
    assert_ran(on, "latent")


@pytest.mark.parametrize("seed", sampled(range(8), 0, 1))
def test_latent_training_whose_sums_exceed_l2(on, seed):
    """The backward orders each row, and later jobs start in the middle of theirs.

    One row names nothing, one only the first key, and one has entries far past the end.
    """
    rng = random.Random(seed)
    packed, sizes = seed % 2, WIDE_SIZES[seed // 2 % 2]
    queries, keys = 10 if on.device == "cpu" else 200, (7 + 3 * packed) * 10**6 // sum(sizes)
    heads, block = (rng.choice((16, 70)), 1), (1, rng.choice((1, 1, 4)))
    inputs = make(on, (1, queries), (1, keys), heads, sizes, rng.choice(DTYPES))
    indices = random_indices((1, queries, 1), keys // block[1], rng.randint(256, 600) / keys)
    indices = indices.to(on.device, rng.choice((torch.int32, torch.int64)))
    indices[:, :2] = -1
    indices[:, 1, :, 5] = 0
    indices[:, 2, :, ::3] = torch.iinfo(indices.dtype).max
    options = {"indices": indices, "index_block": block, "causal": rng.random() < 0.5}
    call = partial(flash_attn_func, return_attn_probs=True)
    define = attention
    if packed:
        inputs = {name: x[0] for name, x in inputs.items()}
        options["indices"] = indices[0]
        q_lengths, k_lengths = [queries - 2, 2], [keys - 70, 70]
        ends = [on.ints(offsets(lengths)) for lengths in (q_lengths, k_lengths)]
        define = partial(packed_attention, q_rows=rows_of(q_lengths), k_rows=rows_of(k_lengths))

        def call(q, k, v, **more):
            return flash_attn_varlen_func(
                q, k, v, *ends, queries, keys, **more, return_attn_probs=True
            )

    assert_same_training(inputs, *(with_k_as_v(partial(f, **options)) for f in (call, define)))
    assert_ran(on, "latent")


@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window_size": (100, 1)}], ids=str)
def test_the_gradient_of_qv_without_indices(on, band):
    inputs = make(on, (2, 4), (2, 230), (40, 1), (64, 512), torch.bfloat16)
    call = partial(flash_attn_func, **band, return_attn_probs=True)
    assert_same_training(inputs, call, partial(attention, **band), through_lse=True)
    assert "chosen_latent" in on.kernels[-1].name


@pytest.mark.parametrize("seed", sampled(range(24), 0, 1))
def test_training_on_blocks(on, seed):
    rng = random.Random(seed)
    heads, sizes = choose_heads(rng, (1, 1, 2, 3)), NARROW_SIZES[seed % 4]
    block = rng.choice((64, 128)), rng.choice((64, 128))
    queries, keys = rng.randint(65, 300), rng.randint(1500, 2000)
    inputs = make(on, (2, queries), (2, keys), heads, sizes, rng.choice(DTYPES))
    lead = 2, -(-queries // block[0]), rng.choice((1, heads[1]))
    options = choose(on, rng, lead, keys, block, 0.15)
    call = partial(flash_attn_func, **options, return_attn_probs=True)
    assert_same_training(inputs, call, partial(attention, **options))
    assert_ran(on, "blocks")


def test_more_steps_than_a_warp_has_lanes(on):
    """Each of 37 blocks of queries chooses the first block of keys, and the last chooses 37."""
    inputs = make(on, (1, 37 * 64), (1, 100 * 64), (1, 1), (64, 64), torch.bfloat16)
    indices = torch.full((1, 37, 1, 37), -1, device=on.device)
    indices[..., 0] = 0
    indices[:, -1, :, 1:] = torch.randperm(99)[:36] + 1
    options = {"indices": indices, "index_block": (64, 64)}
    call = partial(flash_attn_func, **options, return_attn_probs=True)
    assert_same_training(inputs, call, partial(attention, **options))
    assert_ran(on, "blocks")


@pytest.mark.parametrize("seed", sampled(range(32), 0, 1, 4))
def test_decode(on, seed):
    """The cache has NaN wherever a call must not read. A latent one may be FP8."""
    rng = random.Random(seed)
    sizes, queries = [*WIDE_SIZES, *NARROW_SIZES][seed % 8], rng.choice((1, 2))
    wide, heads = sizes[1] > 256, choose_heads(rng, (7, 16, 64, 70))
    block = 1, rng.choice((1, 4) if wide else (64, 128))
    used, page = [rng.randint(900, 1500), rng.randint(0, 70)], rng.choice((0, 1 if wide else 8, 48))
    cache = Cache(on, used, sizes[0], page, value_dim=sizes[1], kv_heads=heads[1])
    inputs = make(on, (2, queries), (1, 1), heads, sizes, torch.bfloat16)
    options = choose(on, rng, (2, queries, heads[1]), used[0], block, 0.4)
    options["s_aux"] = on.randn(heads[0]).float()
    stores, factors, more = [cache.k, cache.v], torch.ones(2, 2, heads[1], device=on.device), {}
    if wide and seed % 16 < 8:
        stores = [(store * 16).to(FP8) for store in stores]
        factors = (torch.rand_like(factors) + 0.5) / rng.choice((16, -16))
        more = {"k_descale": factors[0], "v_descale": factors[1]}
    stores[1] = stores["v" in inputs]
    more |= {"block_table": cache.pages() if page else None, "num_splits": rng.choice((0, 3))}
    q, qv = inputs["q"], inputs.get("qv")
    out, lse = flash_attn_with_kvcache(
        q, *stores, qv=qv, **cache.arguments, **options, **more, return_softmax_lse=True
    )
    for b, length in enumerate(used):
        k, v = (
            store.double()[cache.places(b, 0, length)] * factor[b, :, None]
            for store, factor in zip(stores, factors, strict=True)
        )
        own = {"indices": options["indices"][b], "qv": None if qv is None else qv[b]}
        assert_same_forward((out[b], lse[b]), attention(q[b], k, v, **options | own))
    assert_ran(on, "latent" if wide else "blocks")
