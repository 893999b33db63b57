"""Fixtures that run a test on each family of kernels, and show that this family served it."""

import importlib.util
import math
import zlib
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch

import flash_attn
from flash_attn.backends import selection
from flash_attn.dispatch import execute
from tests.stand_in.emulated import *  # noqa: F403
from tests.stand_in.emulated import is_emulated

NATIVE = ("hopper", "portable", "portable-99k", "turing")
GPU_FAMILIES = [pytest.param(name, marks=pytest.mark.gpu) for name in (*NATIVE, "triton")]
MEAN = 0.25  # of test data. An error that shrinks a long sum hides among values of mean zero.


@dataclass
class Target:
    """Where a test runs. `kernels` lists what has run so far."""

    family: str
    device: str
    kernels: list

    @property
    def needs_halves(self):
        """As on a GPU, whether real or emulated."""
        return self.family != "reference"

    def randn(self, *shape, dtype=torch.bfloat16):
        if self.family == "turing" and dtype is torch.bfloat16:
            dtype = torch.float16  # its only 16-bit type
        return (torch.randn(*shape, device=self.device) + MEAN).to(dtype)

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
    oldest = (7, 5) if family == "turing" else (8, 0)
    if torch.version.hip or capability < oldest:
        return f"needs an NVIDIA GPU from sm_{oldest[0]}{oldest[1]} on"
    return "needs an sm_90 GPU" if family == "hopper" and capability != (9, 0) else None


def may_serve(family, kernel, test):
    """Whether a kernel may run in a test of this family."""
    if family == "hopper" and kernel.family == "portable":  # the two share the decode kernels
        return "decode" in kernel.name or test.get_closest_marker("leaves_hopper") is not None
    return kernel.family == family


def poison_results(patch):
    """Results start as NaN, so an element that no kernel writes cannot be right by chance."""
    new_out, run_backward, allocator = execute.new_out, execute.run_backward, execute.allocator

    def poisoning_allocator(result, fill=None):  # for a remembered call
        new = allocator(result, fill)
        return new if fill is not None else lambda: new().fill_(math.nan)

    def poison_gradients(request, backprop):
        for gradient in (backprop.dq, backprop.dk, backprop.dv, backprop.dbias, backprop.dqv):
            if gradient is not None:
                gradient.fill_(math.nan)
        return run_backward(request, backprop)

    patch.setattr(execute, "new_out", lambda *call: new_out(*call).fill_(math.nan))
    patch.setattr(execute, "empty_like", lambda x, **how: torch.full_like(x, math.nan, **how))
    patch.setattr(execute, "allocator", poisoning_allocator)
    patch.setattr(execute, "run_backward", poison_gradients)


def serve_with(family, request):
    test, emulated = request.node, is_emulated(family, request.node)
    if not emulated and (reason := obstacle(family)):
        pytest.skip(reason)
    if family == "turing" and test.get_closest_marker("beyond_turing"):
        pytest.skip("the turing family hands these features to Triton")
    torch.manual_seed(seed := zlib.crc32(test.name.encode()))
    with (
        request.getfixturevalue("emulator_of")(family).installed(seed)
        if emulated
        else nullcontext(),
        pytest.MonkeyPatch.context() as patch,
        flash_attn.use_backend(family),
        flash_attn.record_kernels() as kernels,
    ):
        poison_results(patch)
        if family == "turing":  # test_selection.py shows where such calls go
            patch.setattr(selection, "_fallback", lambda device, dtype, why: pytest.skip(why))
        yield Target(family, "cpu" if emulated or family == "reference" else "cuda", kernels)
    strangers = {kernel for kernel in kernels if not may_serve(family, kernel, test)}
    assert not strangers, f"these ran in place of {family}: {strangers}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test of a family that passes without running any kernel has shown nothing."""
    result = yield
    for name in ("on", "on_gpu", "on_fp8"):
        if name in item.funcargs and not item.get_closest_marker("no_attention"):
            assert item.funcargs[name].kernels, "no attention kernel ran"
    return result


@pytest.fixture(params=["reference", *GPU_FAMILIES])
def on(request):
    """Every family."""
    yield from serve_with(request.param, request)


@pytest.fixture(params=GPU_FAMILIES)
def on_gpu(request):
    """Every family that runs on a GPU."""
    yield from serve_with(request.param, request)


@pytest.fixture(params=["reference", GPU_FAMILIES[0]])
def on_fp8(request):
    """The families that have FP8."""
    yield from serve_with(request.param, request)


@pytest.fixture(params=["reference", pytest.param("best", marks=pytest.mark.gpu)])
def on_device(request):
    """The CPU and the GPU's best family, for tests of what lies above the kernels."""
    able = [family for family in (*NATIVE, "triton") if not obstacle(family)]
    family = "reference" if request.param == "reference" else [*able, "hopper"][0]
    request.applymarker("leaves_hopper")
    yield from serve_with(family, request)
