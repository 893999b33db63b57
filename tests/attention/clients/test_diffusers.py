import pytest
import torch

from tests.attention.definition import assert_close, assert_same_training, attention


@pytest.fixture
def dispatch():
    return pytest.importorskip("diffusers.models.attention_dispatch")


@pytest.mark.parametrize("backend", ["flash", "flash_varlen"])
def test_backend(dispatch, on_device, backend):
    q, k, v = on_device.randn(3, 2, 70, 2, 64)
    with dispatch.attention_backend(backend):
        out = dispatch.dispatch_attention_fn(q, k, v, is_causal=True)
    assert_close(out, attention(q, k, v, causal=True)[0])
    assert len(on_device.kernels) == 1


def test_passes_of_context_parallelism(dispatch, on_device):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, lse = dispatch._flash_attention_forward_op(ctx, q, k, v, return_lse=True)
            return out, lse.mT

        backward = staticmethod(dispatch._flash_attention_backward_op)

    inputs = dict(zip("qkv", on_device.randn(3, 2, 70, 2, 64), strict=True))
    assert_same_training(inputs, lambda q, k, v: Attention.apply(q, k, v), attention)
