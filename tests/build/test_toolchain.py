"""Command lines, for the platforms that this machine cannot run too."""

from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from flash_attn_dist.build.host_compiler import split_cxx
from flash_attn_dist.build.ninja import quoted
from flash_attn_dist.build.toolchain import HostCompiler, Toolchain
from flash_attn_dist.errors import Problem
from flash_attn_dist.record import library_name

GENCODE = ["arch=compute_80,code=sm_80"]
CUDA = PureWindowsPath(r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v12.9")
CL = PureWindowsPath(r"C:\Program Files\Microsoft Visual Studio\VC\bin\cl.exe")
WINDOWS = Toolchain(CUDA / "bin/nvcc.exe", "12.9.86", HostCompiler(CL), windows=True)


def linux(nvcc="/cuda/bin/nvcc", host="/usr/bin/g++", specs="", **options):
    compiler = HostCompiler(PurePosixPath(host), specs=specs)
    return Toolchain(PurePosixPath(nvcc), "12.9.86", compiler, **options)


def test_windows_compile():
    command = WINDOWS.compile("unit.cu", "unit" + WINDOWS.object_suffix, GENCODE)
    assert command[:3] == [str(CUDA / "bin/nvcc.exe"), "-ccbin", str(CL)]
    assert {f"-Xcompiler={flag}" for flag in ("/Zc:__cplusplus", "/Zc:preprocessor", "/MT")} <= set(
        command
    )
    assert command[-1] == "unit.obj"
    assert not any("-fPIC" in word for word in command)


def test_windows_links_from_a_response_file_and_needs_no_symbolic_links():
    command = WINDOWS.link(library_name("win32"))
    assert command[-4:] == ["--options-file", "objects.rsp", "-o", "flash_attn.dll"]
    assert f"-L{CUDA / 'lib/x64'}" in command
    assert not any("libstdc++" in word or "version-script" in word for word in command)
    assert WINDOWS.links == {}


def test_cross_build_uses_the_hosts_headers_and_the_targets_runtime():
    toolchain = linux(cross_from="x86_64", cudart_dir=Path("/arm/lib"))
    assert "--target-directory=x86_64-linux" in toolchain.compile("a.cu", "a.o", GENCODE)
    assert toolchain.links["cudart"] == Path("/arm/lib") and "-Lcudart" in toolchain.link("a.so")


def test_condas_rpath_is_overridden():
    assert "-Xcompiler=-specs=builtin.specs" in linux(specs="*link:").link("a.so")
    assert not any("specs" in word for word in linux().link("a.so"))


def test_row_13_tools_in_odd_folders_are_reached_by_links():
    toolchain = linux("/my $cuda/bin/nvcc", "/g`c`c/g++")
    assert toolchain.link("a.so")[:3] == ["cuda/bin/nvcc", "-ccbin", "host/g++"]


def test_ninja_quoting():
    assert quoted(["a b", "$HOME", "c"], windows=False) == "'a b' '$$HOME' c"
    assert quoted([r"C:\a b\python.exe", "$x"], windows=True) == r'"C:\a b\python.exe" $$x'
    with pytest.raises(Problem, match="line break"):
        quoted(["a\nbuild evil: step"], windows=False)


def test_cxx_with_a_launcher_and_arguments():
    assert split_cxx(["ccache", "g++", "-B", "dir"]) == (("ccache",), "g++", ("-B", "dir"))
    assert split_cxx(["g++"]) == ((), "g++", ())
