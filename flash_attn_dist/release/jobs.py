"""The jobs of the release workflow, which holds no list of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flash_attn_dist.matrix.model import Cell, Matrix, WheelSpec

MAX_JOBS = 256  # in one GitHub Actions matrix


def group_cells(cells: Sequence[Cell], limit: int = MAX_JOBS) -> dict[str, list[Cell]]:
    """The finest groups that fit the limit, by name. A group has one wheel and one system.

    At best a job gets one torch build, whose Pythons share the download of NVIDIA's libraries.
    """
    for detail in (4, 3, 2):
        groups = defaultdict(list)
        for cell in cells:
            words = (cell.wheel, cell.os, f"torch{cell.torch}", cell.build)[:detail]
            groups["_".join(words)].append(cell)
        if len(groups) <= limit:
            break
    return dict(groups)


Job = dict[str, str | bool]
_GPU_SYSTEM = "linux-x86_64"


def job_matrices(matrix: Matrix) -> dict[str, list[Job]]:
    def job(spec: WheelSpec, runner: str, **more: str) -> Job:
        return {"wheel": spec.name, "runner": runner, "experimental": spec.experimental, **more}

    anywhere = next(iter(matrix.runners.values()))
    groups = {name: cells[0] for name, cells in group_cells(matrix.cells).items()}
    # For each wheel with kernels, the GPU runs the last group: the newest torch.
    newest = {cell.wheel: name for name, cell in groups.items() if cell.os == _GPU_SYSTEM}
    return {
        "builds": [
            job(spec, matrix.runners[spec.system.name] if spec.system else anywhere)
            for spec in matrix.wheels
        ],
        "checks": [
            job(matrix.wheel(cell.wheel), matrix.runners[cell.os], group=name)
            for name, cell in groups.items()
        ],
        "gpu_checks": [
            job(spec, matrix.gpu_runner, group=newest[spec.name])
            for spec in matrix.wheels
            if matrix.gpu_runner and spec.system and spec.name in newest
        ],
    }
