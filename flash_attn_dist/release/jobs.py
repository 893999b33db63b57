"""The jobs of the release workflow, which holds no list of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flash_attn_dist.matrix.model import Cell, Matrix, WheelSpec

MAX_JOBS = 256  # in one GitHub Actions matrix

Job = dict[str, str | bool]
_MAIN_SYSTEM = "linux-x86_64"  # compiles the GPU code, and is that of the GPU runner


def group_cells(cells: Sequence[Cell], limit: int = MAX_JOBS) -> dict[str, list[Cell]]:
    """The finest groups that fit the limit, by name. A group has one wheel and one system.

    At best a job gets one torch build, whose Pythons share the download of NVIDIA's libraries.
    Experimental cells never share a group with others.
    """
    for detail in (4, 3, 2):
        groups = defaultdict(list)
        for cell in cells:
            words = (cell.wheel, cell.os, f"torch{cell.torch}", cell.build)[:detail]
            groups["_".join(words) + "_experimental" * cell.experimental].append(cell)
        if len(groups) <= limit:
            break
    return dict(groups)


def gpu_codes(matrix: Matrix) -> dict[str, list[WheelSpec]]:
    """Each GPU code that the release compiles, with the wheels that hold it."""
    codes = defaultdict(list)
    for spec in matrix.wheels:
        if spec.system:
            codes[spec.gpu_code].append(spec)
    return dict(codes)


def job_matrices(matrix: Matrix) -> dict[str, list[Job]]:
    main = matrix.runners.get(_MAIN_SYSTEM) or next(iter(matrix.runners.values()))

    def build(spec: WheelSpec) -> Job:
        """cibuildwheel builds a Linux wheel on its own processor. The others are built on Linux."""
        linux = spec.system.name if spec.system and spec.system.platform == "linux" else ""
        runner = matrix.runners.get(linux, main)
        return _job(spec, runner, spec.experimental) | {"code": spec.gpu_code}

    def check(group: str, cell: Cell, runner: str) -> Job:
        spec = matrix.wheel(cell.wheel)
        job = _job(spec, runner, spec.experimental or cell.experimental)
        return job | {"group": group, "rocm": spec.system is None}

    groups = {name: cells[0] for name, cells in group_cells(matrix.cells).items()}
    # For each wheel with kernels, the GPU runs the last group: the newest torch that must pass.
    newest = {
        cell.wheel: name
        for name, cell in groups.items()
        if cell.os == _MAIN_SYSTEM and matrix.wheel(cell.wheel).system and not cell.experimental
    }
    return {
        "compiles": [
            {"code": code, "runner": main, "experimental": all(s.experimental for s in specs)}
            for code, specs in gpu_codes(matrix).items()
        ],
        "builds": list(map(build, matrix.wheels)),
        "checks": [check(name, cell, matrix.runners[cell.os]) for name, cell in groups.items()],
        "gpu_checks": [
            check(name, groups[name], matrix.gpu_runner)
            for name in newest.values()
            if matrix.gpu_runner
        ],
    }


def _job(spec: WheelSpec, runner: str, experimental: bool) -> Job:
    return {"wheel": spec.name, "runner": runner, "experimental": experimental}
