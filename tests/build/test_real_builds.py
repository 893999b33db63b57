"""Builds with real compilers, judged by the binary."""

import ctypes
import json
import re
import shutil
import sys
import zipfile
from importlib import metadata

import pytest
from elftools.elf.elffile import ELFFile

from flash_attn_dist.record import BuildRecord, library_name
from tests.build.planning import USERS_FLAGS, disabling
from tests.build.toy import REPOSITORY, make_toy

pytestmark = pytest.mark.slow

GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux")


def check_library(run, library):
    """Asserts what holds for every library. Returns its cubins' and its PTX's targets."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert all(GLIBC.match(tag.needed) for tag in tags if tag["d_tag"] == "DT_NEEDED")
    assert not any(tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH") for tag in tags)
    assert all(name.startswith("fa_") for name in exported)

    loaded = ctypes.CDLL(library)
    loaded.fa_build_record.restype = ctypes.c_char_p
    record = BuildRecord.from_binary(loaded.fa_build_record())
    assert record == BuildRecord.from_file(library)

    files = metadata.files("nvidia-cuda-cuobjdump")
    cuobjdump = next(file.locate() for file in files if file.name == "cuobjdump")
    listing = run(cuobjdump, "--list-elf", "--list-ptx", library).stdout
    cubins, ptx = (set(re.findall(rf"sm_(\w+)\.{kind}", listing)) for kind in ("cubin", "ptx"))
    assert cubins == set(record.cubins)
    return cubins, ptx


def test_row_13_odd_paths_give_the_same_wheel_as_plain_ones(run, tmp_path):
    wheels = []
    for folder in (tmp_path / "plain", tmp_path / "a b $HOME `id` 'é' 好"):
        toy = make_toy(folder / "toy")
        run(
            *(sys.executable, "-m", "build", "--wheel", "--no-isolation", toy),
            FLASH_ATTN_CUDA_ARCHS="8.6 9.0",
            FLASH_ATTN_CACHE_DIR=str(folder / "cache"),
            TMPDIR=str(folder),
            SOURCE_DATE_EPOCH="1700000000",
        )
        wheels += (toy / "dist").iterdir()
    assert wheels[0].read_bytes() == wheels[1].read_bytes()
    with zipfile.ZipFile(wheels[1]) as wheel:
        wheel.extractall(tmp_path / "unpacked")
    library = tmp_path / "unpacked/flash_attn_dist" / library_name()
    assert check_library(run, library) == ({"86", "90", "90a"}, {"80"})


def test_pypis_nvcc_on_a_machine_that_shows_no_toolkit(run, toy, provided, tmp_path):
    site = provided("TEST_PYPI_NVCC")
    (tmp_path / "bin").mkdir()
    for tool in ("g++", "as", "ld"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    script = (
        "from flash_attn_dist.build import toolkits; toolkits.USUAL_FOLDERS = ();"
        "from flash_attn_dist.cli import main; main(['build'])"
    )
    hidden = {"PATH": str(tmp_path / "bin"), "CONDA_PREFIX": "", "PYTHONPATH": str(site)}
    done = run(sys.executable, "-c", script, cwd=toy, FLASH_ATTN_CUDA_ARCHS="80;120", **hidden)
    assert f"({site}/nvidia/cu13/bin/nvcc)" in done.stderr
    assert check_library(run, toy / "flash_attn_dist" / library_name()) == ({"80", "120"}, {"80"})


def kernel_names(library):
    loaded = ctypes.CDLL(library)
    loaded.fa_kernel_names.restype = ctypes.c_char_p
    return loaded.fa_kernel_names().decode().split()


def registered_kernels(library):
    """In the plan's terms, which leave out the tile and the part of a backward pass."""
    return {
        re.sub(r"_(keys|queries|fused|\d+x\d+)", "", name) if "_d0_" not in name else "support"
        for name in kernel_names(library)
        if "transpose" not in name
    }


def build_the_kernels(run, out, **settings):
    command = (sys.executable, "-m", "flash_attn_dist")
    run(*command, "build", "--out", out, cwd=REPOSITORY, **settings)
    planned = json.loads(run(*command, "plan", "--json", cwd=REPOSITORY, **settings).stdout)
    assert registered_kernels(out / library_name()) == set(planned["kernels"])
    return out / library_name()


def test_a_real_users_flags_with_nvcc_12_6_and_the_oldest(run, provided, tmp_path):
    flags = disabling(*USERS_FLAGS)
    usual, oldest = (
        build_the_kernels(run, tmp_path / toolkit, CUDA_HOME=str(provided(toolkit)), **flags)
        for toolkit in ("TEST_CUDA_12", "TEST_CUDA_12_0")
    )
    assert check_library(run, usual) == ({"90", "90a"}, set())
    # CUDA 13's cuobjdump cannot read 12.0's cubins. The names hold each kernel's tile.
    assert kernel_names(oldest) == kernel_names(usual)
    assert "merge_bf16_d0_4x0" in kernel_names(oldest)


def test_inference_only_with_the_release_compiler_has_no_slowed_kernel(run, provided, tmp_path):
    flags = ("BACKWARD", "FP16", "SOFTCAP", "ALIBI", "DROPOUT", "HDIM96", "HDIM192", "HDIM256")
    settings = {
        "CUDA_HOME": str(provided("TEST_PYPI_NVCC") / "nvidia/cu13"),
        "FLASH_ATTN_CUDA_ARCHS": "90",
        "FLASH_ATTN_CHECK_KERNELS": "1",
    }
    cubins, _ = check_library(
        run, build_the_kernels(run, tmp_path, **settings, **disabling(*flags))
    )
    assert cubins == {"90", "90a"}
