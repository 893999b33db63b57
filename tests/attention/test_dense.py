import random
import sys
from functools import partial

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from tests.attention.definition import (
    assert_close,
    assert_gradient_close,
    assert_same_training,
    attention,
    scores_of,
)
from tests.attention.marks import sampled

with_lse = partial(flash_attn_func, return_attn_probs=True)


def make(on, queries=200, keys=333, heads=4, kv_heads=2, dim=64, batch=2, dtype=torch.bfloat16):
    return {
        "q": on.randn(batch, queries, heads, dim, dtype=dtype),
        "k": on.randn(batch, keys, kv_heads, dim, dtype=dtype),
        "v": on.randn(batch, keys, kv_heads, dim, dtype=dtype),
    }


def compare(inputs, through_lse=False, **options):
    calls = partial(with_lse, **options), partial(attention, **options)
    assert_same_training(inputs, *calls, through_lse)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("dim", [8, 59, 64, 80, 96, 128, 160, 192, 256])
def test_head_sizes(on, dim, dtype):
    compare(make(on, dim=dim, dtype=dtype), causal=dtype is torch.float16)


@pytest.mark.parametrize("options", sampled([{}, {"causal": True}, {"window_size": (70, 9)}], {}))
@pytest.mark.parametrize("dim", sampled([16, 32], 32))
def test_narrow_heads_beyond_short_lengths(on, dim, options):
    compare(make(on, 270, dim=dim), **options)
    assert on.family != "portable" or all("_d32_" in kernel.name for kernel in on.kernels)


OPTIONS = {
    "causal": {"causal": True},
    "window": {"window_size": (70, 9)},
    "only itself": {"window_size": (0, 0)},
    "left only": {"window_size": (130, -1)},
    "huge window": {"window_size": (sys.maxsize, 2**31)},
    "causal overrides right": {"causal": True, "window_size": (40, 40)},
    "softcap": {"softcap": 2.0, "causal": True},
}


@pytest.mark.parametrize("lengths", [(150, 400), (400, 150)], ids=["wide", "tall"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(on, options, lengths):
    compare(make(on, *lengths), **options)


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_scale_that_is_not_positive(on, scale):
    compare(make(on), softmax_scale=scale, causal=True)


@pytest.mark.parametrize("seed", sampled(range(12), 0, 1, 2))
def test_random_shapes(on, seed):
    rng = random.Random(seed)
    queries, keys = (rng.choice([1, 2, 63, 128, 129, 257, rng.randint(1, 600)]) for _ in "qk")
    kv_heads, group, dim = rng.randint(1, 2), rng.choice([1, 3, 8]), rng.choice([32, 72, 128, 256])
    window = rng.choice([(-1, -1), (rng.randint(0, 200), rng.randint(0, 200))])
    inputs = make(on, queries, keys, kv_heads * group, kv_heads, dim, rng.randint(1, 2))
    # Under a causal mask, two keys leave one row with a gradient, and its rounding never averages.
    compare(inputs, seed % 3 == 0, causal=seed % 2 == 0 and keys != 2, window_size=window)


@pytest.mark.sanitize
@pytest.mark.leaves_hopper
@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=["per head", "per sequence"])
def test_alibi(on, shape):
    compare(make(on), alibi_slopes=torch.rand(shape, device=on.device) / 4, causal=len(shape) == 1)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_sinks_also_on_rows_with_no_key(on, dtype):
    inputs = make(on, 200, 120) | {"s_aux": on.randn(4, dtype=dtype) + 2}
    compare(inputs, through_lse=True, causal=True, softcap=20.0)


def test_only_the_sinks_are_learnt(on):
    inputs, sinks = make(on), (on.randn(4) + 5).requires_grad_()
    outs = flash_attn_func(**inputs, s_aux=sinks), attention(**inputs, s_aux=sinks)[0]
    assert_gradient_close(*(torch.autograd.grad(out.square().sum(), sinks)[0] for out in outs))


def test_gradient_through_the_lse_alone(on):
    q, k, v = make(on).values()
    q.requires_grad_()
    lses = with_lse(q, k, v)[1], attention(q, k, v)[1]
    assert_gradient_close(*(torch.autograd.grad(lse.sum(), q)[0] for lse in lses))


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "rows first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "features first": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 0))[..., 1:],
    "shared by the batch": lambda x: x[:1].expand_as(x),
    "shared by the heads": lambda x: x[:, :, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(on, layout):
    compare({name: layout(tensor) for name, tensor in make(on).items()}, causal=True)


def test_same_shapes_with_other_strides_options_and_addresses(on):
    for layout in (torch.clone, *LAYOUTS.values()):
        for causal in (False, True, True):
            inputs = {name: layout(tensor) for name, tensor in make(on, 40, 50).items()}
            wanted = attention(**inputs, causal=causal)[0]
            assert_close(flash_attn_func(**inputs, causal=causal), wanted)


def test_packed_forms(on):
    options = {"causal": True, "return_attn_probs": True}
    assert_same_training(
        {"qkv": on.randn(2, 150, 3, 2, 64)},
        partial(flash_attn_qkvpacked_func, **options),
        lambda qkv: attention(*qkv.unbind(2), causal=True),
    )
    assert_same_training(
        {"q": on.randn(2, 100, 4, 40), "kv": on.randn(2, 150, 2, 2, 40)},
        partial(flash_attn_kvpacked_func, **options),
        lambda q, kv: attention(q, *kv.unbind(2), causal=True),
    )


def test_scores_far_below_zero(on):
    q, k, v = make(on).values()
    q, k = q.abs() + 50, torch.full_like(k, -50)
    assert_close(flash_attn_func(q, k, v, causal=True), attention(q, k, v, causal=True)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("queries", "dim"), [(200, 64), (200, 128), (200, 256), (1, 128)])
@pytest.mark.parametrize("sign", [1, -1], ids=["any sign", "negative"])
@pytest.mark.parametrize("size", [1e3, 1e4])
def test_huge_finite_scores(on, size, sign, queries, dim, dtype):
    """Such scores are rounded by about one, or by dozens. A row's weight is all on one key."""
    q, k, v = make(on, queries, 700, dim=dim, dtype=dtype).values()
    q, k = (q * size, k * size) if sign > 0 else (q.abs() * size, k.abs() * -size)
    (out, lse, _), wanted = with_lse(q, k, v.requires_grad_()), attention(q, k, v)
    scores = scores_of(q, k).topk(2).values
    clear = (scores[..., 0] - scores[..., 1] > 1e-5 * scores[..., 0].abs()).mT[..., None]
    assert out.isfinite().all() and clear.float().mean() > 0.8
    assert_close(out * clear, wanted[0] * clear)
    torch.testing.assert_close(lse.double(), wanted[1], atol=0, rtol=1e-5)
    dout = torch.randn_like(out) * clear
    assert_gradient_close(*(torch.autograd.grad(x, v, dout)[0] for x in (out, wanted[0])), "v")


def test_float32_on_the_cpu():
    q, k, v = torch.randn(3, 2, 300, 2, 24)
    compare({"q": q, "k": k, "v": v}, through_lse=True, window_size=(100, 3), softcap=5.0)
