import pytest
import torch
from torch.nn import functional

from flash_attn.modules import mlp
from flash_attn.modules.mlp import GatedMlp, Mlp


def test_mlp():
    module, x = Mlp(8, bias2=False, return_residual=True), torch.randn(3, 8)
    out, residual = module(x)
    assert residual is x and module.fc1.out_features == 32 and module.fc2.bias is None
    assert torch.equal(out, module.fc2(functional.gelu(module.fc1(x))))
    assert mlp.FusedMLP is None and mlp.ParallelFusedMLP is None


@pytest.mark.parametrize("activation", [functional.sigmoid, functional.silu, functional.gelu])
def test_the_second_half_is_the_gate(activation):
    module, x = GatedMlp(8, 20, 5, activation, multiple_of=16), torch.randn(3, 8)
    value, gate = module.fc1(x).split(32, 1)
    torch.testing.assert_close(module(x), module.fc2(value * activation(gate)))


def test_default_hidden_size():
    assert GatedMlp(100).fc2.in_features == 384
    assert GatedMlp(100, multiple_of=1).fc2.in_features == 266
