"""The whole release on one machine, without Docker."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.manifest import Manifest, Wheel
from flash_attn_dist.formats.systems import SYSTEMS
from flash_attn_dist.machine import probe
from flash_attn_dist.matrix.model import LOCAL, Matrix, WheelSpec
from flash_attn_dist.release.assembly import assemble
from flash_attn_dist.release.builder import WheelBuilder, open_builder
from flash_attn_dist.release.cell_check import check_cell
from flash_attn_dist.release.folder import ReleaseFolder
from flash_attn_dist.release.selection import slimmed, wheels_to_build
from flash_attn_dist.settings import Settings
from flash_attn_dist.terminal import say


def release(matrix: Matrix, folder: Path, only: Sequence[str], check: bool) -> Manifest:
    machine = probe()
    chosen = wheels_to_build(matrix, only, machine)
    specs = [slimmed(spec, machine, Settings()) for spec in chosen]
    if specs != chosen:
        say("FLASH_ATTN_CUDA_ARCHS or DISABLE flags are set, so the wheels differ from the matrix")
    out = ReleaseFolder(folder)
    out.prepare()
    with open_builder(matrix, out.staging) as builder:
        current = _carried_over(out, builder)
        wheels = current if only else {}  # runs with --only add up
        for spec in specs:
            wheels.pop(spec.file, None)
            if wheel := _make(spec, matrix, builder, check):
                wheels[spec.file] = wheel
        if LOCAL in only:
            wheel = builder.build_local()
            wheels[wheel.content.file] = wheel
        if not wheels:
            raise Problem("nothing is released: every wheel failed", fix="see the reasons above")
        return assemble(matrix, list(wheels.values()), builder, out)


def _carried_over(out: ReleaseFolder, builder: WheelBuilder) -> dict[str, Wheel]:
    """Stages the wheels of the folder's release that were made from these same sources."""
    earlier = out.manifest()
    wheels = {}
    for wheel in earlier.wheels if earlier else ():
        path = out.path / wheel.content.file
        if wheel.content.is_at(path) and builder.is_from_these_sources(path):
            shutil.copy(path, out.staging)
            wheels[path.name] = wheel
        else:
            say(f"{path} is outdated, and will not be in the new release")
    return wheels


def _make(spec: WheelSpec, matrix: Matrix, builder: WheelBuilder, check: bool) -> Wheel | None:
    """None if an experimental wheel fails."""
    here = (cell for cell in matrix.cells if SYSTEMS[cell.os].hosts(builder.machine))
    cells = [cell for cell in here if check and cell.wheel == spec.name]
    try:
        wheel = builder.build(spec)
        for cell in cells:
            check_cell(cell, builder.folder / spec.file, matrix.torch_index)
    except Problem as failure:
        if not spec.experimental:
            raise
        say(f"leaving out the experimental {spec.name}: {failure}")
        return None
    return wheel
