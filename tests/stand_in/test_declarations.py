"""The library's own declarations of the driver API, against the oldest and a recent cuda.h."""

import subprocess

import pytest

from tests.stand_in.harness import CSRC, HERE


@pytest.mark.parametrize("toolkit", ["TEST_CUDA_12_0", "TEST_PYPI_NVCC"])
def test_they_agree_with_nvidias(provided, toolkit):
    header = next(file for file in provided(toolkit).rglob("include/cuda.h"))
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{CSRC}", f"-I{header.parent}"]
    done = subprocess.run([*command, HERE / "declarations.cpp"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
