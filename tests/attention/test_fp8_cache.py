"""An FP8 cache under 16-bit queries. It is as exact as a 16-bit cache of the same numbers."""

import flash_attn_interface as fa3
import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import apply_rope, assert_close, attention, offsets
from tests.attention.marks import sampled

pytestmark = pytest.mark.beyond_turing

FP8 = torch.float8_e4m3fn


class Fp8Cache(Cache):
    def __init__(self, on, used, dim, page, shape, value_dim=None):
        super().__init__(on, used, dim, page, value_dim=value_dim)
        self.stores = (self.k * 64).to(FP8), (self.v * 64).to(FP8)
        factors = [(torch.rand(shape, device=on.device) + 0.5) / 64 for _ in "kv"]
        self.descales = dict(zip(("k_descale", "v_descale"), factors, strict=True))
        self.factors = [factor.expand(len(used), 2)[..., None] for factor in factors]

    def wanted(self, b, q, added=0, pad=0, **options):
        rows = self.places(b, pad, self.used[b] + added)
        pairs = zip(self.stores, self.factors, strict=True)
        return attention(q, *(x.double()[rows] * factor[b] for x, factor in pairs), **options)[0]

    def attend(self, q, page, **options):
        table = self.pages() if page else None
        arguments = self.arguments | self.descales | options
        return flash_attn_with_kvcache(q, *self.stores, block_table=table, **arguments)

    def check(self, out, q, **options):
        for b in range(len(q)):
            own = options | ({"qv": options["qv"][b]} if "qv" in options else {})
            assert_close(out[b], self.wanted(b, q[b], **own))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    ("dim", "page", "shape"), [(128, 16, (3, 2)), (64, 0, (2,)), (256, 0, ())], ids=str
)
def test_decode_with_append(on, dim, page, shape, dtype):
    cache = Fp8Cache(on, [2100, 0, 33], dim, page, shape)
    q, new = on.randn(3, 2, 8, dim, dtype=dtype), on.randn(2, 3, 2, 2, dim, dtype=dtype)
    new[1, 0, 0, 0, :2] = torch.tensor([1000, -1000])  # which saturate
    options = {"block_table": cache.pages(2) if page else None, "causal": True}
    out = flash_attn_with_kvcache(
        q, *cache.stores, *new, **cache.arguments, **cache.descales, **options
    )
    for b, start in enumerate(cache.used):
        for store, rows, factor in zip(cache.stores, new, cache.factors, strict=True):
            stored = (rows[b].float() / factor[b]).clamp(-448, 448).to(FP8)
            assert torch.equal(store.float()[cache.places(b, start, start + 2)], stored.float())
        assert_close(out[b], cache.wanted(b, q[b], 2, causal=True))


def test_keys_are_rotated_before_they_are_stored(on):
    cache, angles = Fp8Cache(on, [70], 64, 0, (1, 2)), on.randn(99, 32) * 3
    q, k, tables = on.randn(1, 1, 4, 64), on.randn(1, 1, 2, 64) / 2, (angles.cos(), angles.sin())
    flash_attn_with_kvcache(q, *cache.stores, k, k, *tables, **cache.arguments, **cache.descales)
    stored = (cache.stores[0][0, 70:71].double() * cache.factors[0][0]).double()
    wanted = apply_rope(k[0], *tables, on.ints([70]), True)
    torch.testing.assert_close(stored, wanted, rtol=0.07, atol=1e-3)


@pytest.mark.sanitize
def test_paged_prefill_in_both_interfaces(on):
    cache, lengths = Fp8Cache(on, [300, 515], 128, 16, (2, 2)), [130, 1]
    q, cu_q, cu_k = on.randn(131, 4, 128), on.ints(offsets(lengths)), on.ints(offsets(cache.used))
    options = {"causal": True, **cache.descales}
    wanted = torch.cat([cache.wanted(b, x, causal=True) for b, x in enumerate(q.split(lengths))])
    out = flash_attn_varlen_func(
        q, *cache.stores, cu_q, cu_k, 130, 515, block_table=cache.pages(), **options
    )
    assert_close(out, wanted)
    out = fa3.flash_attn_with_kvcache(
        q, *cache.stores, **cache.arguments, page_table=cache.pages(), cu_seqlens_q=cu_q, **options
    )
    assert_close(out, wanted)


def assert_widening_kernels(on):
    """Neither family leaves the call to its general kernel."""
    if on.family not in ("reference", "triton"):
        assert all("forward_fp8_cache" in kernel.name for kernel in on.kernels)


# The head size, the page size, the queries of a sequence, and options.
TILED = {
    "draft": (128, 16, 16, {"causal": True}),
    "small pages": (128, 3, 70, {"causal": True, "softcap": 5.0}),
    "window": (112, 16, 50, {"window_size": (70, 0)}),
    "dense and split": (128, 0, 20, {"num_splits": 2}),
    "d64": (48, 16, 60, {"causal": True}),
    "d256": (256, 16, 40, {"causal": True}),
}


@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16], torch.bfloat16), ids=str)
@pytest.mark.parametrize("kind", sampled(TILED, "small pages", "window"))
def test_prefill_and_drafts(on, kind, dtype):
    dim, page, rows, options = TILED[kind]
    cache, q = Fp8Cache(on, [400, 0, 90], dim, page, (3, 2)), on.randn(3, rows, 8, dim, dtype=dtype)
    if "window_size" in options:  # the pages before a window may be freed
        cache.table, whole = cache.table.clone(), cache.table
        cache.table[0, : (400 - rows - 70) // page] = -1
    out = cache.attend(q, page, **options)
    if "window_size" in options:
        cache.table = whole
    cache.check(out, q, **{name: x for name, x in options.items() if name != "num_splits"})
    assert_widening_kernels(on)


# With 64 heads in a group, 16 queries have their keys widened ahead, and room for 1,024 of them.
# The head size, the page size, the keys of each sequence, and options.
AHEAD = {
    "beyond its room": (64, 16, [1100], {"causal": True}),
    "window": (128, 3, [300, 0, 20], {"window_size": (70, 0)}),
    "dense and split": (112, 0, [700, 130], {"num_splits": 2, "softcap": 5.0}),
    "invariant": (128, 16, [1300], {"window_size": (1100, 0), "num_splits": 1}),
    "d256": (256, 16, [1100, 90], {"causal": True}),
    "d512": (512, 16, [1100], {"causal": True}),
}


@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16], torch.bfloat16), ids=str)
@pytest.mark.parametrize("kind", sampled(AHEAD, "beyond its room", "window"))
def test_keys_that_many_queries_read(on, kind, dtype):
    dim, page, used, options = AHEAD[kind]
    cache = Fp8Cache(on, used, dim, page, (len(used), 2))
    q, whole = on.randn(len(used), 16, 128, dim, dtype=dtype), cache.table
    if "window_size" in options:  # the pages before a window may be freed
        cache.table = whole.clone()
        cache.table[0, : (used[0] - 16 - options["window_size"][0]) // page] = -1
    out = cache.attend(q, page, **options)
    cache.table = whole
    cache.check(out, q, **{name: x for name, x in options.items() if name != "num_splits"})


def test_only_the_prefills_of_a_mixed_batch_are_widened_ahead(on):
    cache, lengths = Fp8Cache(on, [200, 515, 90, 300], 128, 16, (4, 2)), [1, 40, 3, 33]
    q, cu_q, cu_k = on.randn(77, 64, 128), on.ints(offsets(lengths)), on.ints(offsets(cache.used))
    options = {"causal": True, "block_table": cache.pages(), **cache.descales}
    out = flash_attn_varlen_func(q, *cache.stores, cu_q, cu_k, 40, 515, **options)
    for b, (got, x) in enumerate(zip(out.split(lengths), q.split(lengths), strict=True)):
        assert_close(got, cache.wanted(b, x, causal=True))


@pytest.mark.sanitize
def test_a_missing_page_among_widened_keys_spoils_the_rows_that_see_it(on):
    cache, q = Fp8Cache(on, [200], 128, 4, ()), on.randn(1, 16, 128, 128)
    wanted = cache.wanted(0, q[0], causal=True)
    cache.stores = [x.float().nan_to_num().to(FP8) for x in cache.stores]  # one page stands in
    cache.table[0, 192 // 4] = -1
    out = cache.attend(q, 4, causal=True)[0]
    assert_close(out[:8], wanted[:8])
    assert out[8:].isnan().all()


def test_widening_ahead_changes_no_bit(on):
    if on.family in ("reference", "triton"):
        pytest.skip("only the native kernels do that")
    cache, q = Fp8Cache(on, [330], 128, 16, ()), on.randn(1, 16, 128, 128)
    whole, last = (cache.attend(x, 16, causal=True, num_splits=1) for x in (q, q[:, -1:]))
    assert torch.equal(whole[:, -1:], last)


def test_left_pad_in_a_prefill(on):
    cache, q = Fp8Cache(on, [300], 128, 16, ()), on.randn(1, 40, 8, 128)
    out = cache.attend(q, 16, causal=True, cache_leftpad=on.ints([37]))
    assert_close(out[0], cache.wanted(0, q[0], pad=37, causal=True))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_queries_beyond_fp16_and_descales_of_any_sign(on, size):
    """Rows of very different sizes share a tile, and no row's bits depend on another's size."""
    cache, q = Fp8Cache(on, [200], 128, 16, (1, 2)), on.randn(1, 32, 8, 128)
    cache.descales["k_descale"] *= torch.tensor([1, -1], device=on.device) / size
    large = q * size
    mixed = large.clone()
    mixed[:, ::3] = q[:, ::3] * size * 2.0**-40
    outs = [cache.attend(x, 16, num_splits=1) for x in (large, mixed)]
    cache.check(outs[0], large)
    cache.check(outs[1], mixed)
    assert torch.equal(outs[0][:, 1::3], outs[1][:, 1::3])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_fp8_value_is_widened_exactly(on, dtype):
    """A query that sees one key gets its value."""
    v = torch.arange(256, dtype=torch.uint8, device=on.device).view(FP8).view(1, 1, 2, 128)
    q, k = on.randn(1, 64, 2, 128, dtype=dtype), torch.zeros_like(v)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=1, num_splits=1)
    torch.testing.assert_close(out, v.to(q.dtype).expand_as(q), atol=0, rtol=0, equal_nan=True)


def test_a_chunk_has_the_bits_of_its_whole_prompt(on):
    if on.family in ("reference", "triton"):
        pytest.skip("test_repeatability.py has those")
    cache, q = Fp8Cache(on, [330], 128, 16, ()), on.randn(1, 100, 4, 128)
    options = {"window_size": (150, 0), "num_splits": 1}
    whole = cache.attend(q, 16, **options)
    assert torch.equal(whole[:, -1:], cache.attend(q[:, -1:], 16, **options))


@pytest.mark.parametrize(
    ("page", "rows"), [pytest.param(64, 1, marks=pytest.mark.sanitize), (5, 9), (0, 1)]
)
def test_latent_attention(on, page, rows):
    cache = Fp8Cache(on, [200, 70], 64, page, (2, 2), value_dim=512)
    q, qv = on.randn(2, rows, 16, 64), on.randn(2, rows, 16, 512) / 2
    qv[0, 0, 3] *= 1e-5
    cache.check(cache.attend(q, page, qv=qv, causal=True), q, qv=qv, causal=True)


def test_head_size_512(on):
    cache, q = Fp8Cache(on, [100], 512, 16, (1, 2)), on.randn(1, 20, 4, 512)
    cache.check(cache.attend(q, 16, causal=True), q, causal=True)
