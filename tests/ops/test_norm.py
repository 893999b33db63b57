import random

import pytest
import torch
from torch.nn.functional import linear

from flash_attn.ops.triton.layer_norm import (
    RMSNorm,
    layer_norm_fn,
    layer_norm_linear_fn,
    rms_norm_fn,
)
from tests.ops.definition import assert_rounded, assert_same_training, norm

EPS = 1e-2  # large enough to show
both_norms = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])


@both_norms
@pytest.mark.parametrize("shape", [(5,), (70, 128), (2, 3, 1000), (3, 4096), (2, 20000)], ids=str)
def test_plain(on, shape, rms):
    inputs = {"x": on.randn(*shape, mean=2), "w": on.randn(shape[-1]), "b": on.randn(shape[-1])}
    assert_same_training(
        lambda x, w, b: layer_norm_fn(x, w, b, eps=EPS, is_rms_norm=rms),
        lambda x, w, b: norm(x, w, b, EPS, rms),
        inputs,
    )


@both_norms
def test_many_rows_for_each_program(on_device, rms):
    x, weight = on_device.randn(3001, 2048, mean=1), on_device.randn(2048, dtype=torch.float32)
    assert_same_training(
        lambda x, w: layer_norm_fn(x, w, None, eps=EPS, is_rms_norm=rms),
        lambda x, w: norm(x, w, None, EPS, rms),
        {"x": x, "w": weight},
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_combinations(on, seed):
    rng = random.Random(seed)
    shape = (2, rng.choice([1, 5, 19]), rng.choice([24, 250, 768]))
    dtype, weight_dtype, residual_dtype = (rng.choice([on.half, torch.float32]) for _ in range(3))
    rms, prenorm, fp32, centred = (rng.random() < 0.5 for _ in range(4))
    p, out_dtype = rng.choice([0, 0.25]), rng.choice([None, None, torch.float32])
    third = rng.choice(["x1", "rowscale", None])
    inputs = {"x": on.randn(*shape, dtype=dtype, mean=1)}
    if rng.random() < 0.6:
        inputs["residual"] = on.randn(*shape, dtype=residual_dtype)
    if third == "x1":
        inputs["x1"] = on.randn(*shape, dtype=dtype)
    rowscale = on.randn(*shape[:-1], dtype=dtype) if third == "rowscale" else None
    names = ["weight", *rng.choice([[], ["bias"]]), *rng.choice([[], ["weight1", "bias1"]])]
    inputs |= {name: on.randn(shape[-1], dtype=weight_dtype) for name in names}
    stream_dtype = inputs.get("residual", torch.empty(0) if fp32 else inputs["x"]).dtype
    masks = []

    def call(bias=None, **tensors):
        *results, mask, mask1 = layer_norm_fn(
            **tensors,
            bias=bias,
            eps=EPS,
            dropout_p=p,
            rowscale=rowscale,
            prenorm=prenorm,
            residual_in_fp32=fp32,
            zero_centered_weight=centred,
            is_rms_norm=rms,
            return_dropout_mask=True,
            out_dtype=out_dtype,
        )
        assert (mask is not None, mask1 is not None) == (p > 0, p > 0 and third == "x1")
        assert results[0].dtype == (out_dtype or dtype)
        assert not prenorm or results[-1].dtype == stream_dtype
        masks.extend(1 if kept is None else kept.double() / (1 - p) for kept in (mask, mask1))
        return tuple(results)

    def define(x, weight, bias=None, residual=0, x1=0, weight1=None, bias1=None):
        x = x if rowscale is None else x * rowscale[..., None]
        stream = x * masks[0] + x1 * masks[1] + residual
        pairs = [(w, b) for w, b in ((weight, bias), (weight1, bias1)) if w is not None]
        return *(norm(stream, w + centred, b, EPS, rms) for w, b in pairs), *[stream] * prenorm

    # The kernels' backward pass reads the stream as it was stored.
    assert_same_training(call, define, inputs, noise=3 * torch.finfo(stream_dtype).eps)


def test_strided_inputs_and_gradients(on):
    def call(function, x, w):
        y = function(x[:, 64:128], w[::2]) + function(x[:, ::3], w[:64]) * 0
        return y.T

    assert_same_training(
        lambda x, w: call(lambda x, w: rms_norm_fn(x, w, None, eps=EPS), x, w),
        lambda x, w: call(lambda x, w: norm(x, w, None, EPS, True), x, w),
        {"x": on.randn(9, 192), "w": on.randn(128)},
    )


def test_only_the_stream_is_used(on):
    assert_same_training(
        lambda x, r: layer_norm_fn(x, None, None, r, prenorm=True)[1],
        lambda x, r: x + r,
        {"x": on.randn(3, 40), "r": on.randn(3, 40, dtype=torch.float32)},
    )


def test_dropout_is_fair_and_follows_the_seed(on):
    x = on.randn(64, 1024)

    def masks():
        options = {"x1": x, "dropout_p": 0.3, "return_dropout_mask": True}
        return torch.stack(rms_norm_fn(x, None, None, **options)[1:]).float()

    torch.manual_seed(1)
    first, second = masks(), masks()
    torch.manual_seed(1)
    assert torch.equal(first, masks())
    assert first.mean().item() == pytest.approx(0.7, abs=0.006)
    neighbours = [first.roll(1, 0), first.roll(1, 1), *(first.roll(n, 2) for n in (1, 2, 4, 8))]
    for other in (second, *neighbours):
        assert (first * other).mean().item() == pytest.approx(0.49, abs=0.01)


@pytest.mark.parametrize("training", [False, True])
def test_given_buffers_are_filled(on, training):
    x, residual = on.randn(4, 32).requires_grad_(training), on.randn(4, 32)
    wanted = layer_norm_fn(x, None, None, residual, prenorm=True)
    for out in (torch.empty_like(x), on.randn(32, 4).T):
        stream = residual.clone()
        got = layer_norm_fn(x, None, None, stream, prenorm=True, out=out, residual_out=stream)
        assert got[0] is out and got[1] is stream and out.requires_grad == training
        assert torch.equal(out, wanted[0]) and torch.equal(stream, wanted[1])


@pytest.mark.parametrize("centred", [False, True])
def test_module(on, centred):
    module = RMSNorm(48, EPS, 0.5, centred, on.device, on.half)
    x, residual = on.randn(2, 3, 48), on.randn(2, 3, 48)
    assert list(module.state_dict()) == ["weight"] and module.bias is None
    assert (module(x) == 0).float().mean() > 0.3
    y, stream = module.eval()(x, residual, prenorm=True)
    assert_rounded(stream, x.double() + residual)
    assert_rounded(y, norm(x.double() + residual, None, None, EPS, rms=True))


def test_norm_then_linear(on):
    shapes = {"x": (5, 32), "w": (32,), "b": (32,), "matrix": (8, 32), "shift": (8,), "r": (5, 32)}
    inputs = {name: on.randn(*shape, dtype=torch.float32) for name, shape in shapes.items()}
    assert_same_training(
        lambda **given: layer_norm_linear_fn(*given.values(), eps=EPS, prenorm=True),
        lambda x, w, b, matrix, shift, r: (
            linear(norm(x + r, w, b, EPS, False), matrix, shift),
            x + r,
        ),
        inputs,
    )
    with torch.autocast(on.device, on.half):
        assert layer_norm_linear_fn(*inputs.values()).dtype == on.half


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (r"weight must have shape \(8,\)", {"weight": torch.ones(4)}),
        (r"residual must have shape \(2, 8\)", {"residual": torch.ones(8)}),
        ("bias must be on cpu", {"bias": torch.ones(8, device="meta")}),
        ("exclude each other", {"x1": torch.ones(2, 8), "rowscale": torch.ones(2)}),
        ("bias1 needs weight1", {"bias1": torch.ones(8)}),
        ("below 1", {"dropout_p": 1}),
        ("x must be floats", {"x": torch.ones(2, 8, dtype=torch.long)}),
    ],
)
def test_bad_argument(message, options):
    with pytest.raises(RuntimeError, match=message):
        layer_norm_fn(**{"x": torch.ones(2, 8), "weight": torch.ones(8), "bias": None} | options)
