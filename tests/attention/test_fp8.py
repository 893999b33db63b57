"""FP8's error is within twice that of PyTorch on the same inputs with FP8-rounded weights."""

import math

import flash_attn_interface as fa3
import pytest
import torch

from tests.attention.caches import Cache
from tests.attention.definition import attention, offsets, rows_of, within
from tests.attention.marks import sampled

FP8 = torch.float8_e4m3fn


def descales(on, batch):
    factors = torch.rand(3, batch, 2, device=on.device) + 0.25
    return dict(zip(("q_descale", "k_descale", "v_descale"), factors, strict=True))


def assert_within_bound(out, sequences, scales, **options):
    """`sequences` holds each one's (q, k, v), and `out` their rows one after another."""
    exact, plain = [], []
    for b, qkv in enumerate(sequences):
        pairs = zip(qkv, scales.values(), strict=True)
        real = [x.double() * s[b].repeat_interleave(x.shape[1] // 2)[:, None] for x, s in pairs]
        exact.append(attention(*real, **options)[0])
        rounded = attention(*real, reweigh=lambda w: w.float().to(FP8).double(), **options)[0]
        plain.append(rounded.bfloat16())
    error, usual = ((x.double() - torch.cat(exact)).abs().max() for x in (out, torch.cat(plain)))
    assert out.dtype == torch.bfloat16
    within(error.item(), 2 * usual.item(), "FP8 out")


@pytest.mark.parametrize("dim", [64, 128, 256, 72])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (90, 0), "softcap": 5.0}], ids=str
)
def test_dense(on_fp8, dim, options):
    q, (k, v) = on_fp8.randn(2, 300, 4, dim, dtype=FP8), on_fp8.randn(2, 2, 523, 2, dim, dtype=FP8)
    scales = descales(on_fp8, 2)
    out = fa3.flash_attn_func(q, k, v, **scales, **options)
    assert_within_bound(out.flatten(0, 1), zip(q, k, v, strict=True), scales, **options)


@pytest.mark.parametrize("dim", sampled([64, 128, 256], 128))
def test_packed(on_fp8, dim):
    lengths, scales = [130, 1, 0, 300], descales(on_fp8, 4)
    cu, (q, k, v) = on_fp8.ints(offsets(lengths)), on_fp8.randn(3, 431, 2, dim, dtype=FP8)
    out = fa3.flash_attn_varlen_func(q, k, v, cu, cu, 300, 300, causal=True, **scales)
    assert_within_bound(out, [(q[r], k[r], v[r]) for r in rows_of(lengths)], scales, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_descales_of_any_sign(on_fp8, dim):
    q, (k, v) = on_fp8.randn(2, 300, 4, dim, dtype=FP8), on_fp8.randn(2, 2, 523, 2, dim, dtype=FP8)
    scales = descales(on_fp8, 2)
    scales["q_descale"] *= torch.tensor([[1, -1], [0, -1]], device=on_fp8.device)
    out = fa3.flash_attn_func(q, k, v, **scales, causal=True)
    assert_within_bound(out.flatten(0, 1), zip(q, k, v, strict=True), scales, causal=True)


@pytest.mark.parametrize("dim", sampled([128, 200, 256], 256))
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (600, 9)}], ids=str)
def test_many_queries_for_each_key(on_fp8, dim, options):
    """Above size 128, these make Hopper transpose V ahead."""
    q_lengths, k_lengths, scales = [600, 40, 0, 130], [777, 0, 9, 128], descales(on_fp8, 4)
    q, (k, v) = on_fp8.randn(770, 16, dim, dtype=FP8), on_fp8.randn(2, 914, 2, dim, dtype=FP8)
    cu = [on_fp8.ints(offsets(lengths)) for lengths in (q_lengths, k_lengths)]
    out = fa3.flash_attn_varlen_func(q, k, v, *cu, 600, 777, **options, **scales)
    pairs = zip(rows_of(q_lengths), rows_of(k_lengths), strict=True)
    assert_within_bound(out, [(q[r], k[c], v[c]) for r, c in pairs], scales, **options)


def test_repeated_call(on_fp8):
    q = on_fp8.randn(1, 200, 2, 128, dtype=FP8)
    first, *later = (fa3.flash_attn_func(q, q, q) for _ in range(3))
    assert all(torch.equal(first, out) for out in later)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dim", "page", "splits"), [(64, 0, 0), (128, 16, 3), (256, 256, 1)])
def test_cache(on_fp8, dim, page, splits):
    cache, scales = Cache(on_fp8, [700, 0, 33], dim, page), descales(on_fp8, 3)
    stores = cache.k.to(FP8), cache.v.to(FP8)
    q, (k, v) = on_fp8.randn(3, 2, 8, dim, dtype=FP8), on_fp8.randn(2, 3, 2, 2, dim, dtype=FP8)
    table = cache.pages(2) if page else None
    out = fa3.flash_attn_with_kvcache(
        q, *stores, k, v, **cache.arguments, page_table=table, num_splits=splits, **scales
    )
    held = [
        [x.float()[cache.places(b, 0, n + 2)] for x in stores] for b, n in enumerate(cache.used)
    ]
    assert all(torch.equal(values[-2:], v[b].float()) for b, (_, values) in enumerate(held))
    assert_within_bound(out.flatten(0, 1), [(q[b], *kv) for b, kv in enumerate(held)], scales)


@pytest.mark.parametrize("queries", [1, 140])
@pytest.mark.parametrize("page", [16, 64])
def test_left_pad_in_a_paged_cache(on_fp8, page, queries):
    cache, pads, scales = Cache(on_fp8, [500, 300], 128, page), [37, 128], descales(on_fp8, 2)
    for b, pad in enumerate(pads):
        cache.k[cache.places(b, 0, pad)] = cache.v[cache.places(b, 0, pad)] = math.nan
    q, stores = on_fp8.randn(2, queries, 4, 128, dtype=FP8), (cache.k.to(FP8), cache.v.to(FP8))
    places = {"cache_leftpad": on_fp8.ints(pads), "page_table": cache.pages()}
    out = fa3.flash_attn_with_kvcache(q, *stores, **cache.arguments, **places, **scales)
    held = [cache.places(b, pads[b], n) for b, n in enumerate(cache.used)]
    sequences = [(q[b], *(x.float()[rows] for x in stores)) for b, rows in enumerate(held)]
    assert_within_bound(out.flatten(0, 1), sequences, scales)


def relative_error(q, k, v):
    out, wanted = fa3.flash_attn_func(q, k, v)[:, :8], attention(q[:, :8], k, v)[0]
    return ((out - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 256])
def test_long_rows_keep_their_mean(on_fp8, queries, dim):
    """FP8 tensor cores sum in less than fp32, which loses the small terms of a long row."""
    keys = 65536 if on_fp8.device == "cuda" else 4096
    q, (k, v) = on_fp8.randn(1, queries, 4, dim), on_fp8.randn(2, 1, keys, 1, dim)
    within(relative_error(*(x.to(FP8) for x in (q, k, v + 1))), 0.01, "out")


@pytest.mark.parametrize("queries", [1, 128])
def test_weights_behind_an_attention_sink(on_fp8, queries):
    """The first key's score is 12 above the others, and its value is zero."""
    q, (k, v) = on_fp8.randn(1, queries, 1, 128), on_fp8.randn(2, 1, 4096, 1, 128)
    q[..., 0], k[..., 0], k[0, 0], v[0, 0] = 8, 0, 0, 0
    k[0, 0, 0, 0] = 12 * 128**0.5 / 8
    within(relative_error(*(x.to(FP8) for x in (q, k, v))), 0.1, "out")


def test_descales_default_to_one_and_there_is_no_backward(on_fp8):
    q = on_fp8.randn(1, 9, 2, 64, dtype=FP8).requires_grad_()
    out, lse = fa3.flash_attn_func(q, q[:, :4], q[:, :4], causal=True, return_attn_probs=True)
    ones = torch.ones(1, 2, device=on_fp8.device)
    assert torch.equal(out, fa3.flash_attn_func(q, q[:, :4], q[:, :4], causal=True, v_descale=ones))
    assert (lse[..., :5] == -math.inf).all() and lse[..., 5:].isfinite().all()
    with pytest.raises(RuntimeError, match="FP8 attention has no backward"):
        out.sum().backward()
