"""Backward passes with too few tiles of keys to fill the GPU, so that several jobs share each."""

from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func
from tests.attention.definition import assert_same_training, attention
from tests.attention.marks import sampled
from tests.attention.test_block_mask import patchy
from tests.attention.test_dense import compare, make
from tests.attention.test_dropout import keeping, seeded
from tests.attention.test_model_shapes import compare_packed

BANDS = {"full": {}, "causal": {"causal": True}, "window": {"window_size": (300, 700)}}


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("dim", sampled([32, 64, 128, 256, 512], 64))
def test_many_queries_over_few_keys(on, dim, band):
    compare(make(on, 1500, 140, heads=1, kv_heads=1, dim=dim, batch=1), **BANDS[band])


@pytest.mark.beyond_turing
@pytest.mark.parametrize("dim", sampled([64, 128], 128))
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_the_same_under_a_mask(on, kind, dim):
    keep = patchy((1, 1, 1100, 140), on.device)
    inputs = make(on, 1100, 140, heads=2, kv_heads=1, dim=dim, batch=1)
    compare(inputs, attn_bias=keep if kind == "bool" else keep.bfloat16().log())


def test_the_same_with_dropout(on):
    inputs = make(on, 1100, 140, heads=2, kv_heads=1, batch=1)
    call = partial(seeded, flash_attn_func, dropout_p=0.3)
    assert_same_training(inputs, call, partial(attention, reweigh=keeping(call(**inputs)[2], 0.3)))


@pytest.mark.sanitize
def test_packed_sequences_have_parts_of_their_own_size(on):
    compare_packed(on, [1300, 0, 70], [140, 9, 0], 3, 1, 64)


@pytest.mark.parametrize("group", sampled([6, 7], 6))
def test_a_large_group_repeats_exactly(on, group):
    inputs = make(on, 400, 140, heads=group, kv_heads=1, dim=128, batch=1)
    call = partial(flash_attn_func, deterministic=True, return_attn_probs=True)
    assert_same_training(inputs, call, attention)
    leaves = [x.requires_grad_() for x in inputs.values()]
    first, second = (
        torch.autograd.grad(call(*leaves)[0], leaves, inputs["q"].detach()) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))
