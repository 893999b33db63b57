"""Tries a wheel in one cell: installs it beside that torch, loads its library and runs a call."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from flash_attn_dist.matrix.model import Cell
from flash_attn_dist.release.environment import neutral
from flash_attn_dist.release.tools import module, run
from flash_attn_dist.terminal import say

_CHILD = Path(__file__).with_name("cell_child.py")


def check_commands(
    cell: Cell, wheel: Path, torch_index: str | None, venv: Path, gpu: bool
) -> list[list[str | Path]]:
    python = venv / ("Scripts/python.exe" if cell.os.startswith("windows") else "bin/python")
    install = module("uv", "pip", "install", "--quiet", "--python", python)
    index = ["--index-url", torch_index.replace("{build}", cell.build)] if torch_index else []
    # Without "+gil", uv may take a free-threaded interpreter that it has at hand.
    interpreter = cell.python if cell.python.endswith("t") else f"{cell.python}+gil"
    return [
        module("uv", "venv", "--quiet", "--no-project", "--python", interpreter, venv),
        [*install, *index, f"torch=={cell.torch}.*"],
        [*install, wheel],
        [python, "-I", _CHILD, cell.torch, cell.cuda, "cuda" if gpu else "cpu"],
    ]


def check_cell(cell: Cell, wheel: Path, torch_index: str | None, gpu: bool = False) -> None:
    with tempfile.TemporaryDirectory(prefix="fa") as scratch:
        commands = check_commands(cell, wheel.absolute(), torch_index, Path(scratch, "venv"), gpu)
        for command in commands:
            report = run(f"check {cell}", command, cwd=Path(scratch), env=neutral(os.environ))
    say(f"{cell}: {report.strip()}")
    if os.environ.get("GITHUB_ACTIONS"):  # a hosted runner's disk holds few torch builds
        run("free the disk", module("uv", "cache", "clean", "--quiet", "torch"))
