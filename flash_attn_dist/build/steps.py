"""Turns a plan into the steps that make the library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from flash_attn_dist.build.cache import object_key
from flash_attn_dist.build.commands import Toolchain
from flash_attn_dist.build.ninja import Step
from flash_attn_dist.build.plan import Plan
from flash_attn_dist.build.sources import Snapshot, record_source, unit_source


def compile_steps(
    plan: Plan,
    toolchain: Toolchain,
    snapshot: Snapshot,
    version: str,
    objects: Path,
    environ: Mapping[str, str],
) -> list[Step]:
    """One step for each unit, then one for the build record. Adds their sources to `snapshot`."""

    def step(subject: str, source: tuple[str, bytes], gencode: Sequence[str], kernels: int) -> Step:
        output = Path(source[0]).stem + toolchain.object_suffix
        command = toolchain.compile(source[0], output, gencode)
        key = object_key(toolchain, command, snapshot.add(*source), environ)
        # Neither the launcher nor the threads change the object, so the key leaves them out.
        threads = [f"--threads={plan.jobs.threads}"] if gencode and plan.jobs.threads > 1 else []
        return Step(
            output,
            [*plan.tools.launcher, *command, *threads],
            subject,
            cached=objects / f"{key}-{output}",
            weight=1 + 2 * kernels,
        )

    steps = [
        step(
            f"csrc/{unit.source} ({unit.name})",
            unit_source(unit),
            plan.gencode.values(unit.code),
            len(unit.kernels),
        )
        for unit in plan.units
    ]
    record = plan.record(version, snapshot.fingerprint)
    return [*steps, step("the build record", record_source(record), [], 0)]
