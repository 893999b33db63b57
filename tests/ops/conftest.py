"""Runs a test on each implementation of the fused operators, and shows that this one served it."""

import importlib
import importlib.util
import os
from dataclasses import dataclass, field

import pytest
import torch

import flash_attn

# Name: device, backend.
TARGETS = {
    "cpu": ("cpu", "auto"),
    "kernels": ("cuda", "auto"),
    "gpu-without-triton": ("cuda", "reference"),
    "interpreted": ("cpu", "triton"),
}
LAUNCHERS = {
    "rotary": ["rotate"],
    "swiglu": ["forward", "backward"],
    "norm": ["forward", "backward"],
    "cross_entropy": ["statistics", "fill_gradient"],
}
GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("kernels", "gpu-without-triton")]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"  # as test_triton.py arranges


@dataclass
class Target:
    device: str
    fused: bool
    launches: list = field(default_factory=list)

    @property
    def half(self):
        """Triton's interpreter rounds to bfloat16 wrongly."""
        return torch.float16 if INTERPRETING else torch.bfloat16

    def randn(self, *shape, dtype=None, mean=0.0):
        return (torch.randn(*shape, device=self.device) + mean).to(dtype or self.half)


def spy_on_launchers(monkeypatch, launches):
    def spy(name, launcher):
        return lambda *arguments: (launches.append(name), launcher(*arguments))[1]

    for operator, names in LAUNCHERS.items():
        module = importlib.import_module(f"flash_attn.ops.fused.kernels.{operator}")
        for name in names:
            monkeypatch.setattr(module, name, spy(f"{operator}.{name}", getattr(module, name)))


def serve(name, monkeypatch):
    device, backend = TARGETS[name]
    target = Target(device, fused=name in ("kernels", "interpreted"))
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if importlib.util.find_spec("triton"):
        spy_on_launchers(monkeypatch, target.launches)
    elif target.fused:
        pytest.skip("needs Triton")
    torch.manual_seed(0)
    with flash_attn.use_backend(backend):
        yield target
    assert bool(target.launches) == target.fused


@pytest.fixture(params=["interpreted"] if INTERPRETING else ["cpu", *GPU])
def on(request, monkeypatch):
    """Every implementation."""
    yield from serve(request.param, monkeypatch)


@pytest.fixture(params=GPU)
def on_gpu(request, monkeypatch):
    """The two that run on a GPU."""
    yield from serve(request.param, monkeypatch)


@pytest.fixture(params=["cpu", GPU[0]])
def on_device(request, monkeypatch):
    """What the CPU and a GPU use by default."""
    yield from serve(request.param, monkeypatch)
