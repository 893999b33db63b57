"""Fixtures that run a test on each family of kernels, and show that this family served it."""

import importlib.util
from dataclasses import dataclass

import pytest
import torch

import flash_attn

NATIVE = ("hopper", "portable", "portable-99k")
GPU_FAMILIES = [pytest.param(name, marks=pytest.mark.gpu) for name in (*NATIVE, "triton")]
# hopper hands some requests to portable, and small GPUs have only the 99 KB tiles.
STAND_INS = {"hopper": {"portable"}, "portable": {"portable-99k"}}


@dataclass
class Target:
    """Where a test runs. `kernels` lists what has run so far."""

    family: str
    device: str
    kernels: list

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(*shape, device=self.device).to(dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def obstacle(family):
    if family == "reference":
        return None
    if not torch.cuda.is_available():
        return "needs a GPU"
    if family == "triton":
        return None if importlib.util.find_spec("triton") else "needs Triton"
    capability = torch.cuda.get_device_capability()
    if torch.version.hip or capability < (8, 0):
        return "needs an NVIDIA GPU from sm_80 on"
    return "needs an sm_90 GPU" if family == "hopper" and capability != (9, 0) else None


def serve_with(family):
    if reason := obstacle(family):
        pytest.skip(reason)
    torch.manual_seed(0)
    with flash_attn.use_backend(family), flash_attn.record_kernels() as kernels:
        yield Target(family, "cpu" if family == "reference" else "cuda", kernels)
    assert {kernel.family for kernel in kernels} <= {family, *STAND_INS.get(family, ())}


@pytest.fixture(params=["reference", *GPU_FAMILIES])
def on(request):
    """Every family."""
    yield from serve_with(request.param)


@pytest.fixture(params=GPU_FAMILIES)
def on_gpu(request):
    """Every family that runs on a GPU."""
    yield from serve_with(request.param)


@pytest.fixture(params=["reference", GPU_FAMILIES[0]])
def on_fp8(request):
    """The families that have FP8."""
    yield from serve_with(request.param)


@pytest.fixture(params=["reference", pytest.param("best", marks=pytest.mark.gpu)])
def on_device(request):
    """The CPU and the GPU's best family, for slow tests of what lies above the kernels."""
    able = [family for family in (*NATIVE, "triton") if not obstacle(family)]
    yield from serve_with("reference" if request.param == "reference" else [*able, "hopper"][0])
