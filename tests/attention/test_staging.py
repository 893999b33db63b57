"""Stand-ins for tensors that kernels cannot address."""

import pytest
import torch
from flash_attn_interface import flash_attn_varlen_func

from flash_attn import flash_attn_func
from flash_attn.backends.staging import Staging
from tests.attention.definition import assert_close, attention
from tests.attention.test_dense import compare, make
from tests.attention.test_unaligned_cache import copied  # noqa: F401


@pytest.mark.parametrize("offset", [0, 1, 2, 4])
@pytest.mark.parametrize("dim", [64, 66, 67, 100])
def test_rows_of_any_alignment(on, dim, offset):
    inputs = make(on, 70, 150, dim=dim + 8, batch=1)
    compare({name: x[..., offset : offset + dim] for name, x in inputs.items()})


@pytest.mark.sanitize
def test_results_are_not_copied_in(on_gpu, copied):  # noqa: F811
    inputs = [x.requires_grad_() for x in make(on_gpu, 70, 150, dim=100, batch=1).values()]
    out = flash_attn_func(*inputs)
    assert len(copied) == len("qkv")
    torch.autograd.grad(out, inputs, out.detach())
    assert len(copied) == 2 * len("qkv") + len(("out", "dout"))


@pytest.mark.sanitize
def test_unused_rows_of_results_stay_zero(on, monkeypatch):
    room = Staging._room

    def poisoned(self, tensor):
        staged = room(self, tensor)
        return staged if staged.data_ptr() == tensor.data_ptr() else staged.fill_(torch.nan)

    monkeypatch.setattr(Staging, "_room", poisoned)
    q, k, v = inputs = [on.randn(150, 2, 100).requires_grad_() for _ in "qkv"]
    ends, used = on.ints([0, 150]), on.ints([140])
    out = flash_attn_varlen_func(*inputs, ends, ends, 150, 150, seqused_q=used, seqused_k=used)
    assert_close(out[:140], attention(q[:140], k[:140], v[:140])[0])
    for result in (out, *torch.autograd.grad(out, inputs, q.detach())):
        assert result[:140].isfinite().all() and not result[140:].any()
