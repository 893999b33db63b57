import random
from dataclasses import replace
from pathlib import Path

from flash_attn_dist.matrix.model import Cell
from flash_attn_dist.release.cell_check import install_commands
from flash_attn_dist.release.jobs import MAX_JOBS, group_cells, job_matrices


def test_every_cell_is_in_one_group_of_one_wheel_and_system_under_any_limit(matrix):
    rng = random.Random(0)
    for _ in range(30):
        cells, limit = rng.sample(matrix.cells, rng.randint(1, 600)), rng.randint(14, MAX_JOBS)
        groups = group_cells(cells, limit).values()
        assert len(groups) <= limit
        assert sorted(str(cell) for group in groups for cell in group) == sorted(map(str, cells))
        assert all(
            len({(cell.wheel, cell.os, cell.experimental) for cell in group}) == 1
            for group in groups
        )


def test_jobs_take_their_runners_from_the_matrix(matrix):
    jobs = job_matrices(matrix)
    builds = {job["wheel"]: (job["runner"], job["experimental"]) for job in jobs["builds"]}
    assert builds["cu13-linux-aarch64"] == ("ubuntu-24.04-arm", False)
    assert builds["cu12-windows-x86_64"] == ("ubuntu-24.04", True)
    assert builds["rocm"] == ("ubuntu-24.04", False)
    assert [job["group"] for job in jobs["checks"]] == list(group_cells(matrix.cells))
    for job, (cell, *_) in zip(jobs["checks"], group_cells(matrix.cells).values(), strict=True):
        assert job["runner"] == matrix.runners[cell.os]
        assert job["experimental"] == ("windows" in cell.os or cell.torch in ("2.15", "2.16"))
        assert job["rocm"] == ("rocm" in cell.cuda)
    assert [job["code"][:8] for job in jobs["compiles"]] == ["nvcc12.9", "nvcc13.0"]
    assert {job["code"] for job in jobs["builds"]} == {"", *(j["code"] for j in jobs["compiles"])}


def test_the_gpu_job_is_optional(matrix):
    assert job_matrices(replace(matrix, gpu_runner=None))["gpu_checks"] == []
    jobs = job_matrices(replace(matrix, gpu_runner="h100"))["gpu_checks"]
    assert [(job["wheel"], job["runner"]) for job in jobs] == [
        ("cu12-linux-x86_64", "h100"),
        ("cu13-linux-x86_64", "h100"),
    ]


def test_a_cell_gets_its_own_python_and_torch_build(matrix):
    cell = Cell("2.10", "12.8", "3.14t", "windows-x86_64", "cu12-windows-x86_64")
    wheel, venv = Path("the.whl"), Path("venv")
    create, torch, rest = install_commands(cell, wheel, matrix, venv)
    assert create[-3:] == ["--python", "3.14t", venv]
    assert torch[-3:] == ["https://download.pytorch.org/whl/cu128", "--no-deps", "torch==2.10.*"]
    assert rest[-1] == wheel
