"""Checks a wheel in one cell: installs it beside that torch, and makes calls through its library.

With no GPU, the tests' stand-in for NVIDIA's driver takes the launches. It also interprets the
wheel's own PTX, whose results must match float64.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.systems import System
from flash_attn_dist.formats.wheel import library_in, read_wheel
from flash_attn_dist.matrix.comparison import listed
from flash_attn_dist.matrix.model import ROCM, Cell, Matrix
from flash_attn_dist.matrix.upstream import torch_builds
from flash_attn_dist.release.binary import ptx_of
from flash_attn_dist.release.environment import neutral
from flash_attn_dist.release.tools import module, run
from flash_attn_dist.support.terminal import say

_CHILD = Path(__file__).with_name("cell_child.py")
_STAND_IN = Path("tests/stand_in")
# Its C++ runtime is hidden, as it would clash with the one that torch has loaded.
_ELF_OPTIONS = (
    *("-fPIC", "-static-libstdc++", "-static-libgcc"),
    "-Wl,--exclude-libs,ALL,-soname,libcuda.so.1",
)


def stand_in_for(wheel: Path) -> Path:
    """The stand-in driver for a wheel's system, which travels beside the wheel."""
    return wheel.with_name(f"{wheel.name}.driver")


def build_stand_in(wheel: Path, system: System, cxx: str | None, root: Path) -> None:
    """With the compiler that built the wheel, since the machine that checks it may have none."""
    source, output = _STAND_IN / "executing_driver.cpp", stand_in_for(wheel).absolute()
    command: list[str | Path]
    if cxx is None:
        command = ["cl", "/nologo", "/std:c++20", "/O1", "/EHsc", "/bigobj", "/Icsrc"]
        command += ["/LD", source, f"/Fe{output}"]
    else:
        command = [cxx, "-std=c++20", "-O1", "-Icsrc", "-shared", source, "-o", output]
        command += ["-static"] if system.platform == "win32" else _ELF_OPTIONS
    run("build the stand-in driver", command, cwd=root, env=neutral(os.environ))


def _stand_in_script(cell: Cell, wheel: Path, scratch: Path) -> list[str | Path]:
    if not stand_in_for(wheel).is_file():
        raise Problem(
            f"{stand_in_for(wheel)} is missing", fix="run `flash-attn pipeline build` for its wheel"
        )
    driver = scratch / ("nvcuda.dll" if cell.os.startswith("windows") else "libcuda.so.1")
    ptx = scratch / "kernels.ptx"
    ptx.write_text(ptx_of(library_in(read_wheel(wheel)), scratch), encoding="utf-8")
    return [(_STAND_IN / "drive.py").absolute(), shutil.copy(stand_in_for(wheel), driver), ptx]


def insist_published(matrix: Matrix, cells: Sequence[Cell]) -> None:
    """Finds a cell that has no torch before any build, and not by a failed check after it."""
    if not cells or "{build}" not in (matrix.torch_index or ""):
        return
    published = torch_builds(matrix)
    missing = [cell for cell in cells if cell.torch_build not in published]
    required = [c for c in missing if not (c.experimental or matrix.wheel(c.wheel).experimental)]
    for line in listed(cell for cell in missing if cell not in required):
        say(f"this experimental check will fail, as PyTorch does not publish {line}")
    if required:
        raise Problem(
            "the matrix has cells that PyTorch does not publish",
            *listed(required),
            fix="run `flash-attn matrix --against-index`, which proposes the edit",
        )


def install_commands(cell: Cell, wheel: Path, matrix: Matrix, venv: Path) -> list[list[str | Path]]:
    install = module("uv", "pip", "install", "--quiet", "--python", venv)
    # Without "+gil", uv may take a free-threaded interpreter that it has at hand.
    interpreter = cell.python if cell.python.endswith("t") else f"{cell.python}+gil"
    create = module("uv", "venv", "--quiet", "--no-project", "--python", interpreter, venv)
    torch = f"torch=={cell.torch}.*"
    if not matrix.torch_index:
        return [create, [*install, torch, wheel]]
    # PyTorch's index has stale copies of many packages. So it gives torch, and after that only
    # what PyPI lacks, such as ROCm's Triton. The default index is the one that uv asks last.
    pytorch = ["--default-index", matrix.torch_index.replace("{build}", cell.build)]
    pypi_first = ["--index", matrix.pypi_index, "--index-strategy", "unsafe-first-match"]
    return [
        create,
        [*install, *pytorch, "--no-deps", torch],
        [*install, *pytorch, *pypi_first, torch, wheel],
    ]


def check_cell(cell: Cell, wheel: Path, matrix: Matrix, gpu: bool = False) -> None:
    with tempfile.TemporaryDirectory(prefix="fa") as scratch:
        venv = Path(scratch, "venv")
        python = venv / ("Scripts/python.exe" if cell.os.startswith("windows") else "bin/python")
        commands = install_commands(cell, wheel.absolute(), matrix, venv)
        commands.append([python, "-I", _CHILD, cell.torch, cell.cuda, "cuda" if gpu else "cpu"])
        if gpu:
            commands.append([python, "-I", "-m", "flash_attn_dist", "doctor", "--full", "--json"])
        elif not cell.cuda.startswith(ROCM):
            commands.append([python, "-I", *_stand_in_script(cell, wheel, Path(scratch))])
        env = neutral(os.environ)
        outputs = [run(f"check {cell}", command, Path(scratch), env) for command in commands]
    if gpu:  # the doctor's report is the release's evidence of a run
        wheel.with_name(f"{wheel.name}.report.json").write_text(outputs.pop(), encoding="utf-8")
    say(f"{cell}: {'; '.join(''.join(outputs).splitlines())}")
    if os.environ.get("GITHUB_ACTIONS"):  # a hosted runner's disk holds few torch builds
        run("free the disk", module("uv", "cache", "clean", "--quiet", "torch"))
