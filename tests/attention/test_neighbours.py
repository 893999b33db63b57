"""Other code in the process: a client's own operators, and a torch of another release."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_attn import flash_attn_func
from flash_attn.core import torch_compat
from flash_attn.dispatch import attend, tracing

ROOT = Path(__file__).parents[2]

# A client that has its own Python layer over flash_attn_2_cuda, as Evo 2 has.
CLIENT = """
@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def theirs(q: torch.Tensor, scale: float) -> torch.Tensor:
    import flash_attn_2_cuda
    return flash_attn_2_cuda.fwd(q, q, q, None, None, 0, scale, True, -1, -1, 0, False, None)[0]
"""
OURS = "from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward, flash_attn_func"
BOTH_WORK = """
x = torch.randn(1, 9, 2, 16)
wanted = flash_attn_func(x, x, x, softmax_scale=0.3, causal=True)
assert torch.equal(torch.ops.flash_attn._flash_attn_forward(x, 0.3), wanted)
ours = _wrapped_flash_attn_forward(x, x, x, 0.0, 0.3, True, -1, -1, 0.0, None, False)
assert torch.equal(ours[0], wanted)
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False):  # under a mode, our calls must not take their operator
    assert torch.equal(flash_attn_func(x, x, x, softmax_scale=0.3, causal=True), wanted)
"""


def run(*program):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", "\n".join(["import torch", *program])]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("imports", [(OURS, CLIENT), (CLIENT, OURS)], ids=["after", "before"])
def test_client_defines_one_of_our_operators(imports):
    done = run(*imports, BOTH_WORK)
    assert done.returncode == 0, done.stderr


def test_old_torch_is_named():
    done = run("torch.__version__ = '2.3.1+cu121'", "import flash_attn")
    assert "needs torch 2.4 or later, but this is torch 2.3.1+cu121" in done.stderr


def test_public_fallbacks_give_the_same_results(on_device, monkeypatch):
    def train():
        out = flash_attn_func(x, x, x, deterministic=True)
        return out, *torch.autograd.grad(out, x, x)

    x = on_device.randn(1, 9, 2, 64).requires_grad_()
    wanted = train()
    maybe = torch_compat._private("torch._C", "_a_name_that_torch_dropped", torch_compat._maybe)
    monkeypatch.setattr(tracing, "in_dispatch_mode", maybe)
    monkeypatch.setattr(attend, "in_autocast", maybe)
    monkeypatch.setattr(torch_compat, "current_stream", torch_compat._public_stream)
    monkeypatch.setattr(torch_compat, "_BelowAutograd", None)
    monkeypatch.setattr(torch_compat, "_empty_on_current_gpu", None)
    assert all(map(torch.equal, train(), wanted))


def test_results_lie_on_their_own_gpu_whichever_is_current(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch_compat, "_current_gpu", current.pop)
    monkeypatch.setattr(torch_compat, "_empty_on_current_gpu", lambda *_: "current")
    monkeypatch.setattr(torch, "empty_strided", lambda *_, device, dtype: device)
    new = torch_compat.quick_allocator((2,), (1,), torch.half, second := torch.device("cuda", 1))
    current += 0, 1
    assert [new(), new()] == ["current", second]


@pytest.mark.no_attention
def test_a_quick_allocator_keeps_the_layout(on_device):
    x = on_device.randn(2, 9, 3, 64).transpose(1, 2)
    made = torch_compat.quick_allocator(tuple(x.shape), x.stride(), x.dtype, x.device)()
    assert (made.shape, made.stride(), made.dtype, made.device) == (
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
    )
