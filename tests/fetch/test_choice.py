"""A wheel matches by rule, not by a list of names."""

import random
from dataclasses import replace

import pytest
from packaging.tags import Tag

from flash_attn_dist import VERSION
from flash_attn_dist.fetch.choice import Build, Need, choose
from flash_attn_dist.formats.manifest import Manifest
from flash_attn_dist.machine import Driver, Gpu
from tests.fetch.releases import RECORD, entry

X86, ARM, WINDOWS = "manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "win_amd64"
TEGRA = {"cubins": ("87", "90", "100", "110", "120")}
WHEELS = (
    *(entry(tag, nvcc) for tag in (X86, WINDOWS) for nvcc in ("12.9.86", "13.0.88")),
    *(entry(ARM, nvcc, **TEGRA) for nvcc in ("12.9.86", "13.0.88")),
    replace(entry(), name="rocm", record=None),
)
BUILD = Build(VERSION, "python")


def glibc(minor, arch="x86_64"):
    return [f"linux_{arch}", *(f"manylinux_2_{each}_{arch}" for each in range(minor, 16, -1))]


def choice(platforms, sms=(), driver=None, build=None, wheels=WHEELS):
    tags = [Tag("py3", "none", platform) for platform in (*platforms, "any")]
    gpus = [Gpu("GPU", sm) for sm in sms]
    need = Need(RECORD.fingerprint, gpus, driver and Driver.from_release(driver), build, tags)
    return choose(Manifest(VERSION, "python", tuple(wheels)), need)


@pytest.mark.parametrize(
    ("platforms", "sms", "driver", "expected"),
    [
        pytest.param(glibc(28), [80], "525.60", f"cu12-{X86}", id="glibc 2.28"),
        pytest.param(glibc(41), [89], "580.65", f"cu13-{X86}", id="a later glibc"),
        pytest.param(glibc(35), [], None, f"cu12-{X86}", id="a container with no GPU"),
        pytest.param(glibc(35), [86], "572.16", f"cu12-{X86}", id="WSL, with Windows's driver"),
        pytest.param(glibc(39, "aarch64"), [121], "580.95", f"cu13-{ARM}", id="DGX Spark"),
        pytest.param(glibc(35, "aarch64"), [87], "540.4", f"cu12-{ARM}", id="Jetson Orin"),
        pytest.param([WINDOWS], [120], "581.29", f"cu13-{WINDOWS}", id="Windows"),
        pytest.param(glibc(35), [75, 90, 103], "575.57", f"cu12-{X86}", id="mixed GPUs"),
        pytest.param(glibc(35), [130], "700.1", f"cu13-{X86}", id="a future GPU, by PTX"),
    ],
)
def test_the_wheel_for_a_machine(platforms, sms, driver, expected):
    result = choice(platforms, sms, driver)
    assert result.wheel.name == expected
    assert len(result.rejected) == len(WHEELS) - 1 and all(result.rejected.values())


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"platforms": glibc(27)}, f"is for {X86}, and this Python runs on manylinux_2_27_x86_64"),
        ({"platforms": ["musllinux_1_2_x86_64"]}, "runs on musllinux_1_2_x86_64"),
        ({"driver": "470.82"}, "needs driver 525"),
        ({"sms": [87], "driver": "540.4"}, "cannot compile PTX"),
        ({"wheels": [entry(X86, fingerprint="0123")]}, "other sources"),
        ({"build": replace(BUILD, sources="edited")}, "other Python sources"),
        ({"build": replace(BUILD, version=f"{VERSION}.mine")}, "has version"),
        ({"build": replace(BUILD, targets=(86, 87))}, "no cubin for the requested sm_87"),
        ({"build": replace(BUILD, disabled=frozenset({"FP16"}))}, "does not honour FLASH_ATT"),
        ({"build": BUILD, "wheels": [entry(X86, disabled=("FP16",))]}, "DISABLE_FP16, which"),
    ],
)
def test_why_no_wheel_fits(machine, reason):
    result = choice(**{"platforms": glibc(35)} | machine)
    assert result.wheel is None
    assert reason in result.explanation()[0]


def test_a_cubin_beats_ptx_and_a_full_wheel_a_slim_one():
    for lesser in ({"cubins": ("80",)}, {"disabled": ("FP16",)}):
        wheels = [entry(X86), entry(X86, "13.0.88", **lesser)]
        assert choice(glibc(35), [90], "580.1", wheels=wheels).wheel == wheels[0]


def test_whatever_is_chosen_runs_there_in_any_order_of_the_manifest():
    rng = random.Random(0)
    for _ in range(300):
        platforms = rng.choice([glibc(rng.randint(24, 40), "aarch64"), glibc(35), [WINDOWS]])
        sms = rng.sample([75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121], rng.randint(0, 2))
        branch = rng.randint(500, 600)
        result = choice(platforms, sms, f"{branch}.1")
        assert result == choice(platforms, sms, f"{branch}.1", wheels=rng.sample(WHEELS, 7))
        if wheel := result.wheel:
            assert wheel.name.partition("-")[2] in platforms and wheel.min_driver <= branch
            ptx_works = branch >= {"cu12": 575, "cu13": 580}[wheel.index]
            assert ptx_works or all(sm < 80 or wheel.record.code.has_cubin_for(sm) for sm in sms)
