"""The rule for "this binary runs on this machine"."""

import random

import pytest

from flash_attn_dist.device_code import DeviceCode, cubin_runs_on
from flash_attn_dist.machine import Driver, Gpu
from tests.build.fakes import A100, RTX_5090, T4

CAPABILITIES = (80, 86, 87, 89, 90, 100, 101, 103, 107, 110, 120, 121)


@pytest.mark.parametrize(
    ("target", "served"),
    [
        ("80", {80, 86, 89}),
        ("86", {86, 89}),
        ("87", {87}),
        ("90a", {90}),
        ("100a", {100}),
        ("100f", {100, 103, 107}),
        ("101", {101, 110}),
        ("110", {101, 110}),
        ("120", {120, 121}),
        ("121", {121}),
    ],
)
def test_where_a_cubin_runs(target, served):
    assert {sm for sm in CAPABILITIES if cubin_runs_on(target, sm)} == served


def test_a_cubin_needs_only_a_driver_of_its_major():
    code = DeviceCode((12, 9), ("80",))
    assert code.objections([A100], Driver.from_release("525.60")) == []
    assert "needs driver 525" in code.objections([A100], Driver.from_release("520.61"))[0]


def test_ptx_needs_a_driver_as_new_as_its_nvcc():
    code = DeviceCode((12, 9), ("80",), ptx=80)
    assert code.objections([RTX_5090], Driver.from_release("575.51")) == []
    assert "cannot compile PTX" in code.objections([RTX_5090], Driver.from_release("570.86"))[0]


def test_ptx_does_not_run_on_an_earlier_gpu():
    assert "no code" in DeviceCode((12, 9), ("90",), ptx=90).objections([A100], None)[0]


def test_a_t4_needs_code_only_where_no_later_gpu_does():
    assert DeviceCode((12, 9), ("75", "80")).objections([T4], None) == []
    assert "no code for the Tesla T4" in DeviceCode((12, 9), ("80",), 80).objections([T4], None)[0]
    assert DeviceCode((12, 9), ("80",)).objections([T4, A100], None) == []


def test_more_code_or_a_newer_driver_never_hurts():
    rng = random.Random(0)
    for _ in range(1000):
        cuda = rng.choice([(12, 0), (12, 9), (13, 0)])
        *cubins, extra = map(str, rng.sample(CAPABILITIES, 3))
        ptx, gpus = rng.choice([None, 80, 90]), [Gpu("", rng.choice(CAPABILITIES))]
        older, newer = (Driver.from_release(str(r)) for r in sorted(rng.sample(range(500, 600), 2)))
        if not DeviceCode(cuda, tuple(cubins), ptx).objections(gpus, older):
            assert not DeviceCode(cuda, (*cubins, extra), ptx).objections(gpus, newer)
