"""The modules through which training libraries call us, as they are published."""

import enum
import sys
import types
from unittest.mock import MagicMock

import pytest
import torch

from tests.attention.clients.loading import load, needs
from tests.attention.definition import apply_rope, assert_close, attention
from tests.ops.definition import assert_same_training, norm

OLMO_CONFIGS = ["olmo_core.config", "olmo_core.nn.config", "olmo_core.nn.functional"]


@needs("verl")
@pytest.mark.parametrize("inplace", [False, True])
def test_verl_log_probabilities(on_device, inplace):
    verl = load("verl.utils.torch_functional", without=["tensordict", "verl.utils.device"])
    assert verl.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE  # or else it falls back in silence
    labels = torch.randint(5000, (2, 9), device=on_device.device)
    assert_same_training(
        lambda x: verl.logprobs_from_logits(x * 1, labels, inplace),
        lambda x: x.log_softmax(-1).gather(-1, labels[..., None])[..., 0],
        {"x": 3 * on_device.randn(2, 9, 5000)},
    )


def assert_is_a_norm(module, on, rms):
    torch.nn.init.normal_(module.to(on.device).weight)
    assert_same_training(
        lambda x: module(x),
        lambda x: norm(x, module.weight, getattr(module, "bias", None), module.eps, rms),
        {"x": on.randn(2, 5, 64)},
    )


@needs("nanotron")
def test_nanotron_norms(on_device):
    norms = load("nanotron.nn.layer_norm")
    assert_is_a_norm(norms.TritonLayerNorm(64), on_device, rms=False)
    assert_is_a_norm(norms.TritonRMSNorm(64), on_device, rms=True)


@needs("llmfoundry")
def test_llm_foundry_norm(on_device, monkeypatch):
    registry = MagicMock(register_class=lambda name: lambda cls: cls)
    monkeypatch.setitem(
        sys.modules, "llmfoundry.layers_registry", types.SimpleNamespace(norms=registry)
    )
    module = load("llmfoundry.models.layers.norm").TritonRMSNorm(64)
    assert_is_a_norm(module, on_device, rms=True)


@pytest.fixture
def olmo_configs(monkeypatch):
    """Its configuration classes need further libraries, and no part of them runs here."""
    bases = types.SimpleNamespace(
        Config=object, ModuleConfig=object, StrEnum=enum.Enum, DType=torch, l2_normalize=None
    )
    for name in OLMO_CONFIGS:
        monkeypatch.setitem(sys.modules, name, bases)


@needs("olmo_core")
def test_olmo_core_norm_and_rotary(on_device, olmo_configs):
    module = load("olmo_core.nn.layer_norm").FusedRMSNorm(size=64, dtype=torch.bfloat16)
    assert_is_a_norm(module, on_device, rms=True)
    layers = load("olmo_core.nn.rope", without=["olmo_core.utils"])
    rope = layers.FusedRotaryEmbedding(head_size=16, theta=100)
    positions = torch.arange(9, device=on_device.device)
    angles = positions[:, None] * 100 ** -(positions[:8].double() / 8)

    def define(qkv):
        q, k = (
            apply_rope(x, angles.cos(), angles.sin(), positions[4:], False)
            for x in qkv.unbind(2)[:2]
        )
        return torch.stack((q, k, qkv[:, :, 2]), 2)

    inputs = {"qkv": on_device.randn(2, 5, 3, 2, 16)}
    assert_same_training(lambda qkv: rope(qkv, start_pos=4), define, inputs)


@needs("olmo_core")
def test_olmo_core_attention(on_device, cute):
    api = load("olmo_core.nn.attention.flash_attn_api", without=["olmo_core.nn.attention.ring"])
    q, k, v = on_device.randn(3, 2, 40, 2, 64)
    mask = {"causal": True, "window_size": (9, 0)}
    for dispatch in (api.dispatch_flash_attn, api.dispatch_flash_attn_3, api.dispatch_flash_attn_4):
        assert_close(dispatch(q, k, v, **mask), attention(q, k, v, **mask)[0])
    step = api.dispatch_flash_attn_4(q[:, :1], k, v, seqused_k=on_device.ints([30, 30]), **mask)
    assert_close(step, attention(q[:, :1], k[:, :30], v[:, :30], **mask)[0][:, 0])
