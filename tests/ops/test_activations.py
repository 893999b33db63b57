import math

import pytest
import torch

from flash_attn.ops import activations
from tests.ops.definition import assert_rounded, assert_same_training, swiglu


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 1000)], ids=str)
def test_swiglu(on, shape, dtype):
    x, y = (4 * on.randn(1, *shape, dtype=dtype)[0] for _ in "xy")
    assert_same_training(lambda x, y: activations.swiglu(x, y), swiglu, {"x": x, "y": y})
    assert activations.swiglu(x, y).dtype == x.dtype


@pytest.mark.parametrize("width", [48, 2100])
@pytest.mark.parametrize(
    "halves",
    [lambda z: z.chunk(2, -1), lambda z: (z[..., ::2], z[..., 1::2]), lambda z: z.mT.chunk(2)],
    ids=["chunks", "interleaved", "transposed"],
)
def test_swiglu_of_views(on, halves, width):
    assert_same_training(
        lambda z: activations.swiglu(*halves(z)),
        lambda z: swiglu(*halves(z)),
        {"z": on.randn(2, 9, width)},
    )


def test_swiglu_saves_only_its_inputs_and_survives_extremes(on):
    x = torch.tensor([-6e4, -100, 0, 100, 6e4], device=on.device, dtype=on.half).requires_grad_()
    y = torch.ones_like(x)
    out = activations.SwiGLUFunction.apply(x, y)
    assert [saved.data_ptr() for saved in out.grad_fn.saved_tensors] == [x.data_ptr(), y.data_ptr()]
    assert_rounded(out, x.relu())
    assert torch.autograd.grad(out, x, y)[0].tolist() == pytest.approx([0, 0, 0.5, 1, 1])


def test_swiglu_broadcasts():
    inputs = {"x": torch.randn(3, 4), "y": torch.randn(4)}
    assert_same_training(lambda x, y: activations.swiglu(x, y), swiglu, inputs)


def gelu(x):
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


@pytest.mark.parametrize(
    ("forward", "backward", "define"),
    [
        (activations.sqrelu_fwd, activations.sqrelu_bwd, lambda x: x.relu() ** 2),
        (torch.relu, activations.relu_bwd, torch.relu),
        (activations.gelu_fwd, activations.gelu_bwd, gelu),
    ],
)
def test_single_passes(forward, backward, define):
    x, g = torch.randn(2, 50, generator=torch.Generator().manual_seed(0)).bfloat16()
    wanted, pull_back = torch.func.vjp(define, x.double())
    assert_rounded(forward(x), wanted)
    assert_rounded(backward(g, x), pull_back(g.double())[0])


def test_gelu_with_a_bias():
    assert_same_training(
        lambda x, b: (activations.bias_gelu_impl(x, b), activations.fast_gelu_impl(x)),
        lambda x, b: (gelu(x + b), gelu(x)),
        {"x": torch.randn(3, 8), "b": torch.randn(8)},
    )
