"""What FlashAttention-3's interface adds, FP8 aside."""

import math
from functools import partial

import flash_attn_interface as fa3
import pytest
import torch

from tests.attention.caches import Cache
from tests.attention.definition import (
    apply_rope,
    assert_close,
    assert_gradient_close,
    assert_same_forward,
    assert_same_training,
    attention,
    offsets,
    packed_attention,
    rows_of,
)
from tests.attention.marks import sampled

define = partial(attention, blind=-math.inf)
VALUE_SIZES = [(192, 128), (64, 256), (128, 64), (72, 20)]


def compare(q, k, v, **options):
    call = partial(fa3.flash_attn_func, **options, return_attn_probs=True)
    assert_same_training({"q": q, "k": k, "v": v}, call, partial(define, **options))


@pytest.mark.parametrize("causal", sampled([False, True], True), ids=["full", "causal"])
@pytest.mark.parametrize(("dim", "value_dim"), VALUE_SIZES)
def test_value_size(on, dim, value_dim, causal):
    shapes = (300, 4, dim), (210, 2, dim), (210, 2, value_dim)
    compare(*(on.randn(2, *shape) for shape in shapes), causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), VALUE_SIZES)
def test_value_size_in_decode(on, dim, value_dim):
    cache, q = Cache(on, [600, 3], dim, 16, value_dim=value_dim), on.randn(2, 1, 8, dim)
    k, v = on.randn(2, 1, 2, dim), on.randn(2, 1, 2, value_dim)
    out = fa3.flash_attn_with_kvcache(
        q, cache.k, cache.v, k, v, **cache.arguments, page_table=cache.pages(1)
    )
    assert_close(out, cache.attend_batch(q, added=1)[0])


@pytest.mark.parametrize("lengths", [(400, 400), (150, 421), (421, 150)], ids=str)
@pytest.mark.parametrize(
    ("chunk", "mask"), [(100, {}), (256, {"causal": True}), (7, {"window_size": (3, 90)})]
)
def test_chunk(on, lengths, chunk, mask):
    q, (k, v) = on.randn(1, lengths[0], 4, 64), on.randn(2, 1, lengths[1], 2, 64)
    compare(q, k, v, attention_chunk=chunk, **mask)


@pytest.mark.sanitize
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
def test_used_lengths(on, packed):
    used_q, used_k, slots = [130, 0, 7], [20, 50, 150], [150] * 3
    q, k, v = on.randn(3, 450, 2, 64)
    for tensor, used in ((q, used_q), (k, used_k), (v, used_k)):
        for b, length in enumerate(used):
            tensor[150 * b + length : 150 * (b + 1)] = math.nan
    cu = on.ints(offsets(slots)) if packed else None

    def call(**qkv):
        qkv = [tensor if packed else tensor.unflatten(0, (3, 150)) for tensor in qkv.values()]
        lengths = cu, cu, 150, 150, on.ints(used_q), on.ints(used_k)
        out, lse = fa3.flash_attn_varlen_func(*qkv, *lengths, causal=True, return_attn_probs=True)
        return (out, lse) if packed else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))

    rows = {"q_rows": rows_of(slots, used_q), "k_rows": rows_of(slots, used_k)}
    wanted = partial(packed_attention, **rows, causal=True, blind=-math.inf)
    assert_same_training({"q": q, "k": k, "v": v}, call, wanted)


@pytest.mark.sanitize
@pytest.mark.parametrize(("page", "splits", "chunk"), [(0, 0, 0), (1, 3, 0), (256, 1, 128)])
def test_ragged_queries_and_new_rows(on, page, splits, chunk):
    lengths, positions = [1, 140, 0, 3], [5, 0, 9, 70]
    cache, cu = Cache(on, [900, 30, 8, 0], 128, page), on.ints(offsets(lengths))
    q, (k, v), angles = on.randn(144, 8, 128), on.randn(2, 144, 2, 128), on.randn(200, 32)
    tables, options = (angles.cos(), angles.sin()), {"causal": True, "attention_chunk": chunk}
    got = fa3.flash_attn_with_kvcache(
        *(q, cache.k, cache.v, k, v, None, *tables),
        **cache.arguments,
        page_table=cache.table if page else None,
        cu_seqlens_q=cu,
        cu_seqlens_k_new=cu,
        max_seqlen_q=140,
        rotary_seqlens=on.ints(positions),
        num_splits=splits,
        return_softmax_lse=True,
        **options,
    )
    at = on.ints([p + i for p, n in zip(positions, lengths, strict=True) for i in range(n)])
    places = [cache.places(b, n, n + lengths[b]) for b, n in enumerate(cache.used)]
    assert_close(
        torch.cat([cache.k[place] for place in places]), apply_rope(k, *tables, at, True), "k"
    )
    assert torch.equal(torch.cat([cache.v[place] for place in places]), v)
    queries = apply_rope(q, *tables, at, True).to(q.dtype).split(lengths)
    outs, lses = zip(*cache.attend(queries, lengths, **options), strict=True)
    assert_close(got[0], torch.cat(outs))
    torch.testing.assert_close(got[1].double(), torch.cat(lses, 1), atol=2e-2, rtol=0)


def test_batch_index_picks_rows_of_the_page_table(on):
    cache, q, order = Cache(on, [40, 100, 7], page=16), on.randn(3, 1, 4, 64), [2, 0]
    out = fa3.flash_attn_with_kvcache(
        *(q[order], cache.k, cache.v),
        cache_seqlens=on.ints(cache.used)[order],
        cache_batch_idx=on.ints(order),
        page_table=cache.pages(),
    )
    assert_close(out, cache.attend_batch(q)[0][order])


def test_grouped_heads_packed_in_one_tensor(on):
    assert_same_training(
        {"qkv": on.randn(2, 150, 8, 64)},
        partial(fa3.flash_attn_qkvpacked_func, num_heads_q=4, return_attn_probs=True),
        lambda qkv: define(*qkv.split([4, 2, 2], 2)),
    )


def test_private_passes(on):
    q, dout, buffer = on.randn(3, 2, 90, 2, 64)
    k, v = on.randn(2, 2, 50, 2, 64)
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, out_=buffer, causal=True)
    into = {f"d{name}": torch.empty_like(x) for name, x in zip("qkv", (q, k, v), strict=True)}
    fa3._flash_attn_backward(dout, q, k, v, out, lse, **into, is_causal=True)
    leaves = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    wanted = define(*leaves, causal=True)
    assert_same_forward((buffer, lse), wanted)
    gradients = torch.autograd.grad(wanted[0], leaves, dout.double())
    for (name, got), exact in zip(into.items(), gradients, strict=True):
        assert_gradient_close(got, exact, name[1:])


def test_combine():
    q, k, v = torch.randn(3, 2, 40, 2, 16)
    parts = [define(q, k[:, keys], v[:, keys]) for keys in (slice(9), slice(0), slice(9, 40))]
    outs, lses = (torch.stack(tensors).float() for tensors in zip(*parts, strict=True))
    outs[1] = math.nan
    out, lse = fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.float16)
    assert out.dtype == torch.float16
    assert_same_forward((out.contiguous(), lse.mT), define(q, k, v))
    out, lse = fa3.flash_attn_combine(outs[1:2], lses[1:2].mT, out=q)
    assert out is q and not out.any() and (lse == -math.inf).all()


def test_hints_change_nothing(on):
    q, used = on.randn(2, 5, 2, 64), on.ints([3, 5])
    metadata = fa3.get_scheduler_metadata(2, 5, 5, 2, 2, 64, used)
    call = partial(fa3.flash_attn_with_kvcache, q, q, q, cache_seqlens=used)
    assert torch.equal(call(scheduler_metadata=metadata, pack_gqa=True), call())


@pytest.mark.parametrize("margin", [8, 1000])
def test_sm_margin_changes_no_result(on, margin):
    q, (k, v) = on.randn(2, 700, 16, 64), on.randn(2, 2, 700, 4, 64)
    call = partial(fa3.flash_attn_func, sm_margin=margin, return_attn_probs=True)
    assert_same_training({"q": q, "k": k, "v": v}, call, define)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("qv must have shape", {"qv": torch.zeros(1)}),
        ("attention_chunk must be positive", {"attention_chunk": -1}),
        ("are for float8_e4m3fn", {"k_descale": torch.ones(1, 2)}),
    ],
)
def test_nothing_that_changes_results_is_ignored(message, options):
    q = torch.zeros(1, 5, 2, 16)
    with pytest.raises(RuntimeError, match=message):
        fa3.flash_attn_func(q, q, q, **options)


def test_sinks_in_every_function(on_device):
    qkv, sinks = on_device.randn(1, 90, 3, 4, 64), on_device.randn(4, dtype=torch.float32) + 3
    (q, k, v), cu = qkv.unbind(2), on_device.ints([0, 90])
    call = partial(fa3.flash_attn_func, return_attn_probs=True)
    assert_same_training({"q": q, "k": k, "v": v, "s_aux": sinks}, call, define)
    for out in (
        fa3.flash_attn_qkvpacked_func(qkv, s_aux=sinks),
        fa3.flash_attn_varlen_func(q[0], k[0], v[0], cu, cu, 90, 90, s_aux=sinks)[None],
        fa3.flash_attn_with_kvcache(q, k, v, s_aux=sinks),
    ):
        assert_close(out, define(q, k, v, sinks)[0])


def test_spellings_of_the_2_8_3_tag(on_device):
    *qkv, dout, out, dq, dk, dv = on_device.randn(8, 1, 90, 2, 64)
    mask = {"causal": True, "window_size": (30, 30)}
    filled, lse, *_ = fa3._flash_attn_forward(*qkv, out=out, **mask)
    fa3._flash_attn_backward(dout, *qkv, out, lse, dq=dq, dk=dk, dv=dv, **mask)
    wanted, pull_back = torch.func.vjp(lambda *x: define(*x, **mask)[0], *(x.double() for x in qkv))
    assert filled is out
    assert_close(out, wanted)
    for got, gradient in zip((dq, dk, dv), pull_back(dout.double()), strict=True):
        assert_gradient_close(got, gradient)
