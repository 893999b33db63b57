"""What each kind of wheel asks of the source build, Windows among them."""

from pathlib import Path

from flash_attn_dist.build.spec import destination, make_spec
from flash_attn_dist.machine import Gpu, Machine
from flash_attn_dist.release.compilers import Toolchain
from flash_attn_dist.release.environment import neutral, wheel_settings
from flash_attn_dist.settings import Settings


def toolchain(spec, cross=False):
    return Toolchain(spec.system, spec.nvcc, cross, Path("/cache"))


def test_the_build_makes_what_the_matrix_says_on_any_machine(matrix):
    stray = {"TORCH_CUDA_ARCH_LIST": "8.6", "FLASH_ATTENTION_DISABLE_FP16": "1", "MAX_JOBS": "3"}
    machine = Machine(gpus=(Gpu("L4", 89),), amd_gpus=("gfx1100",))
    for spec in matrix.wheels:
        settings = Settings(neutral(stray) | wheel_settings(spec))
        asked = make_spec(destination(machine, settings), settings)
        assert (asked.required, asked.optional, asked.disabled) == (spec.archs, (), frozenset())
        assert bool(asked.pure) == (spec.name == "rocm")
        assert settings.check_kernels == (spec.name != "rocm")
        assert settings.force_build and settings.max_jobs == 3 and not settings.check()


def test_windows_takes_nvcc_from_conda_and_leaves_the_host_compiler_to_msvc(matrix):
    spec = matrix.wheel("cu13-windows-x86_64")
    tools = toolchain(spec)
    assert spec.file.endswith("-87cu13-py3-none-win_amd64.whl")
    assert wheel_settings(spec)["FLASH_ATTN_PLATFORM_TAG"] == "win_amd64"
    assert tools.packages == ["cuda-nvcc-impl=13.0.88"]
    assert tools.settings == {"CUDA_HOME": str(tools.prefix / "Library")}


def test_linux_links_against_glibc_2_28_and_a_cross_build_against_the_targets_runtime(matrix):
    spec = matrix.wheel("cu12-linux-aarch64")
    assert "sysroot_linux-aarch64=2.28" in toolchain(spec).packages
    assert toolchain(spec).settings["CXX"].endswith("aarch64-conda-linux-gnu-g++")
    assert "FLASH_ATTN_CUDART_DIR" not in toolchain(spec).settings
    assert "FLASH_ATTN_CUDART_DIR" in toolchain(spec, cross=True).settings
