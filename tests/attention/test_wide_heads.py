"""Head sizes above 256, and latent attention (`qv`)."""

from functools import partial

import flash_attn_interface as fa3
import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import (
    assert_close,
    assert_same_forward,
    assert_same_training,
    attention,
    offsets,
    packed_attention,
    rows_of,
)
from tests.attention.test_dense import compare, make

pytestmark = pytest.mark.beyond_turing


@pytest.mark.sanitize
@pytest.mark.parametrize(("dim", "dtype"), [(320, torch.float16), (512, torch.bfloat16)], ids=str)
def test_training(on, dim, dtype):
    compare(make(on, dim=dim, dtype=dtype), causal=dim == 512)


def test_packed_training_with_a_window(on):
    lengths, options = [70, 0, 300, 1], {"window_size": (90, 5)}
    rows, ends = rows_of(lengths), on.ints(offsets(lengths))
    inputs = {name: x[0] for name, x in make(on, 380, 380, 6, dim=384, batch=1).items()}
    packed = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 300, "max_seqlen_k": 300}
    call = partial(flash_attn_varlen_func, **packed, **options, return_attn_probs=True)
    define = partial(packed_attention, q_rows=rows, k_rows=rows, **options)
    assert_same_training(inputs, call, define)


@pytest.mark.leaves_hopper
def test_training_with_a_learnt_bias_and_softcap(on):
    compare(make(on, 90, 150, dim=512) | {"attn_bias": on.randn(4, 90, 150)}, softcap=5.0)


@pytest.mark.sanitize
@pytest.mark.parametrize("page", [0, 1, 16])
def test_cache_call(on, page):
    cache, q = Cache(on, [900, 33], 512, page), on.randn(2, 1, 8, 512)
    (k, v), table = on.randn(2, 2, 1, 2, 512), cache.pages(1) if page else None
    out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments, block_table=table)
    assert_close(out, cache.attend_batch(q, added=1)[0])


def latent(q, qv, k, v, **options):
    """The same scores come from joining qv to q, and v to k."""
    return attention(torch.cat((q, qv), -1), torch.cat((k, v), -1), v, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("value_dim", [256, 512])
@pytest.mark.parametrize("lengths", [[1, 1], [130, 2]], ids=["decode", "prefill"])
def test_paged_latent_attention(on, lengths, value_dim):
    cache = Cache(on, [1500, 70], 64, 64, value_dim=value_dim, kv_heads=1)
    q, qv = (on.randn(sum(lengths), 16, dim) for dim in (64, value_dim))
    options = {"page_table": cache.pages(), "cu_seqlens_q": on.ints(offsets(lengths))}
    out = fa3.flash_attn_with_kvcache(
        q, cache.k, cache.v, qv=qv, **cache.arguments, **options, causal=True
    )
    for b, rows in enumerate(zip(*(x.split(lengths) for x in (out, q, qv)), strict=True)):
        keys = cache.places(b, 0, cache.used[b])
        assert_close(rows[0], latent(*rows[1:], cache.k[keys], cache.v[keys], causal=True)[0])


def test_dense_latent_attention_has_no_backward(on):
    q, qv, k, v = (on.randn(2, 90, heads, dim) for heads in (4, 1) for dim in (64, 256))
    got = fa3.flash_attn_func(q, k, v, qv=qv.requires_grad_(), return_attn_probs=True)
    assert_same_forward(got, latent(q, qv, k, v))
    with pytest.raises(RuntimeError, match="qv has no backward pass"):
        got[0].sum().backward()
