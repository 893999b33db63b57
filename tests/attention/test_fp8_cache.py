"""An FP8 cache under 16-bit queries. It is as exact as a 16-bit cache of the same numbers."""

import flash_attn_interface as fa3
import pytest
import torch

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention.caches import Cache
from tests.attention.definition import apply_rope, assert_close, attention, offsets

pytestmark = pytest.mark.beyond_turing

FP8 = torch.float8_e4m3fn


class Fp8Cache(Cache):
    def __init__(self, on, used, dim, page, shape):
        super().__init__(on, used, dim, page)
        self.stores = (self.k * 64).to(FP8), (self.v * 64).to(FP8)
        factors = [(torch.rand(shape, device=on.device) + 0.5) / 64 for _ in "kv"]
        self.descales = dict(zip(("k_descale", "v_descale"), factors, strict=True))
        self.factors = [factor.expand(len(used), 2)[..., None] for factor in factors]

    def wanted(self, b, q, added=0, **options):
        rows = self.places(b, 0, self.used[b] + added)
        pairs = zip(self.stores, self.factors, strict=True)
        return attention(q, *(x.double()[rows] * factor[b] for x, factor in pairs), **options)[0]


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


@pytest.mark.leaves_hopper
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
