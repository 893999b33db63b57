"""The steps of the hosted release. Each is one job's command, and runs as well on any machine."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from flash_attn_dist import RELEASE
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import wheel_sources
from flash_attn_dist.formats.manifest import Manifest, Wheel, sha256_of
from flash_attn_dist.machine import probe
from flash_attn_dist.matrix.model import Matrix, WheelSpec
from flash_attn_dist.matrix.yaml_node import suggestion
from flash_attn_dist.release.assembly import assemble
from flash_attn_dist.release.builder import open_builder
from flash_attn_dist.release.cell_check import check_cell
from flash_attn_dist.release.folder import ReleaseFolder
from flash_attn_dist.release.jobs import group_cells, job_matrices
from flash_attn_dist.release.selection import named_wheel
from flash_attn_dist.terminal import say


def plan(matrix: Matrix, tag: str | None, site: Path | None) -> dict[str, str]:
    """The workflow's outputs. A release that `site` already holds needs no job."""
    if tag not in (None, f"v{RELEASE}"):
        raise Problem(
            f"the tag {tag!r:.80} does not name this release, {RELEASE}",
            fix=f"tag it v{RELEASE}, or change RELEASE in flash_attn_dist/__init__.py",
        )
    published = ReleaseFolder(site / RELEASE).manifest() if site else None
    if published and published.sources != wheel_sources(Path.cwd()):
        raise Problem(
            f"release {RELEASE} is already published, from other sources",
            fix="raise RELEASE in flash_attn_dist/__init__.py; a published release never changes",
        )
    jobs = {name: json.dumps(entries) for name, entries in job_matrices(matrix).items()}
    return {"release": RELEASE, "needed": json.dumps(published is None), **jobs}


def build(matrix: Matrix, name: str, wheels: Path, cibuildwheel: bool) -> Wheel:
    spec = named_wheel(matrix, name, probe())
    with open_builder(matrix, wheels) as builder:
        return builder.build(spec, cibuildwheel)


def check(matrix: Matrix, group: str, wheels: Path, gpu: bool) -> None:
    """Tries the group's cells, and leaves a receipt that names the very file that passed."""
    groups = group_cells(matrix.cells)
    if group not in groups:
        raise Problem(f"there is no group {group!r:.80}", fix=suggestion(group, groups))
    wheel = wheels / matrix.wheel(groups[group][0].wheel).file
    if not wheel.is_file():
        raise Problem(f"{wheel} is missing", fix="run `flash-attn pipeline build` for it first")
    receipt = _receipt(wheels, group)
    if gpu or not _has_passed(receipt, wheel):
        for cell in groups[group]:
            check_cell(cell, wheel, matrix.torch_index, gpu)
        receipt.write_text(sha256_of(wheel))


def gather(matrix: Matrix, wheels: Path, folder: Path) -> Manifest:
    """Makes the release from the wheels that passed in all their cells."""
    passed = list(passed_wheels(matrix, wheels))
    out = ReleaseFolder(folder)
    out.prepare()
    with open_builder(matrix, out.staging) as builder:
        adopted = [builder.adopt(wheels / spec.file, spec) for spec in passed]
        return assemble(matrix, adopted, builder, out)


def passed_wheels(matrix: Matrix, wheels: Path) -> Iterator[WheelSpec]:
    """Only an experimental wheel may be missing."""
    for spec in matrix.wheels:
        if not (failure := _failure(matrix, spec, wheels)):
            yield spec
        elif spec.experimental:
            say(f"leaving out the experimental {spec.name}: {failure}")
        else:
            raise Problem(
                f"nothing is released: {spec.name} {failure}", fix="rerun the failed jobs"
            )


def _failure(matrix: Matrix, spec: WheelSpec, wheels: Path) -> str | None:
    wheel = wheels / spec.file
    if not wheel.is_file():
        return "was not built"
    for group, cells in group_cells(matrix.cells).items():
        if cells[0].wheel == spec.name and not _has_passed(_receipt(wheels, group), wheel):
            return f"has not passed the check {group}"
    return None


def _receipt(wheels: Path, group: str) -> Path:
    return wheels / f"{group}.passed"


def _has_passed(receipt: Path, wheel: Path) -> bool:
    return receipt.is_file() and receipt.read_text() == sha256_of(wheel)
