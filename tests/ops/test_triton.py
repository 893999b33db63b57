"""The Triton kernels without a GPU. Triton reads its mode at import, so each test is a process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", minversion="3.7")  # earlier interpreters fail under NumPy 2.4
pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def run_module(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=HERE.parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["rotary", "cross_entropy", "norm", "activations"])
def test_in_the_interpreter(name):
    arguments = "-q", "-k", "interpreted", HERE / f"test_{name}.py"
    assert re.search(r"\d\d passed", run_module("pytest", *arguments, TRITON_INTERPRET="1"))


@pytest.mark.parametrize("gpu", ["cuda 86 32", "cuda 120 32", "hip gfx942 64", "hip gfx1100 32"])
def test_kernels_compile_with_wide_accesses(gpu):
    lines = run_module("tests.ops.compile_kernels", *gpu.split()).splitlines()
    names, wide_accesses = zip(*map(str.split, lines), strict=True)
    assert len(set(names)) == 7 and min(map(int, wide_accesses)) >= 2, lines
