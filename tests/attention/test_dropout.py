from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn.backends.reference.dropout import kept
from tests.attention.definition import (
    assert_close,
    assert_same_training,
    attention,
    offsets,
    rows_of,
    scores_of,
)

pytestmark = pytest.mark.leaves_hopper


def seeded(function, *arguments, **options):
    torch.manual_seed(7)
    return function(*arguments, **options, return_attn_probs=True)


def keeping(dropout_map, p):
    return lambda w: w * ~dropout_map[..., : w.shape[-2], : w.shape[-1]].signbit() / (1 - p)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dim", "options"),
    [(64, {}), (128, {"causal": True, "softcap": 4.0}), (256, {"window_size": (99, 9)})],
)
def test_kernels_drop_the_weights_that_the_map_shows(on, dim, options):
    q, (k, v) = on.randn(2, 150, 4, dim), on.randn(2, 2, 271, 2, dim)
    call = partial(seeded, flash_attn_func, dropout_p=0.3, **options)
    dropout_map = call(q, k, v)[2]
    define = partial(attention, reweigh=keeping(dropout_map, 0.3), **options)
    assert_same_training({"q": q, "k": k, "v": v}, call, define)

    scores = scores_of(q, k, **options)
    assert dropout_map.shape == (2, 4, 256, 384)
    assert_close(dropout_map[..., :150, :271].abs(), (scores - scores.amax(-1, True)).exp())


@pytest.mark.sanitize
def test_packed_sequences(on):
    lengths = [70, 3, 131]
    cu, (q, k, v) = on.ints(offsets(lengths)), on.randn(3, 204, 2, 64)

    def call(q, k, v):
        return seeded(flash_attn_varlen_func, q, k, v, cu, cu, 131, 131, 0.5)

    def define(q, k, v):
        pairs = zip(rows_of(lengths), maps, strict=True)
        parts = [attention(q[r], k[r], v[r], reweigh=keeping(m, 0.5)) for r, m in pairs]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    maps = call(q, k, v)[2]
    assert_same_training({"q": q, "k": k, "v": v}, call, define)


def test_each_call_draws_anew_and_no_dropout_draws_nothing(on):
    q = on.randn(1, 64, 2, 64)
    assert not torch.equal(flash_attn_func(q, q, q, 0.5), flash_attn_func(q, q, q, 0.5))
    assert seeded(flash_attn_func, q, q, q, 0)[2].numel() == 0
    after = on.randn(3)
    torch.manual_seed(7)
    assert torch.equal(after, on.randn(3))


def test_hash_is_the_one_in_the_header():
    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    state, places = [2**32 - 2, -5], torch.randint(2**30, (3, 500))
    wanted = []
    for head, query, key in places.T.tolist():
        row = mix(mix(state[0] + head) ^ mix(state[1] + query))
        bits = mix(row ^ key // 2 * 0x9E3779B9)
        wanted.append((bits >> 16 if key % 2 else bits & 0xFFFF) >= 26214)
    assert kept(0.4, torch.tensor(state), *places).tolist() == wanted
