"""Turns a plan into compile and link steps, and runs them to make the kernel library."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from flash_attn_dist.build import report, requirements
from flash_attn_dist.build.compiler_output import check_hot_kernels
from flash_attn_dist.build.ninja import NinjaRunner, Step
from flash_attn_dist.build.object_cache import BuildCache, object_key
from flash_attn_dist.build.plan import Plan
from flash_attn_dist.build.sources import Snapshot, record_source, unit_source
from flash_attn_dist.build.toolchain import (
    OBJECTS_FILE,
    Toolchain,
    environment,
    workspace,
    write_files,
)
from flash_attn_dist.errors import Problem
from flash_attn_dist.settings import Settings
from flash_attn_dist.terminal import say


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


@contextmanager
def _reported_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some disk space, or move TMPDIR and FLASH_ATTN_CACHE_DIR to a writable disk"
        raise Problem("the build cannot write its files", str(error), fix=fix) from None


@_reported_disk_errors()
def build_library(plan: Plan, root: Path, settings: Settings, destination: Path) -> None:
    """Build the sources under `root` into the file `destination`."""
    tools = plan.tools
    requirements.insist_on(tools.missing)
    assert tools.toolchain and tools.ninja and tools.cutlass
    cache = BuildCache(settings)
    log = cache.new_log()
    log.write_text(report.as_text(plan) + "\n", encoding="utf-8", errors="replace")
    report.announce(plan)
    say(f"{plan.jobs.count} job(s); the log is {log}")

    snapshot = Snapshot(root, tools.cutlass)
    version = settings.wheel_version
    steps = compile_steps(plan, tools.toolchain, snapshot, version, cache.objects, settings.environ)
    objects = [step.output for step in steps]
    name = destination.name
    link = Step(name, tools.toolchain.link(name), "the library", inputs=objects)
    with workspace(tools.toolchain) as folder:
        write_files(folder, {**snapshot.files, OBJECTS_FILE: "\n".join(objects).encode()})
        environ = environment(settings.environ)
        runner = NinjaRunner(tools.ninja, tools.toolkit.version, folder, log, environ)
        runner.run([*steps, link], plan.jobs.count)
        if settings.check_kernels:
            reports = {Path(step.output).stem: runner.messages(step) for step in steps}
            check_hot_kernels(plan.units, reports)
        _install(folder / link.output, destination)
    cache.forget_unused()


def _install(library: Path, destination: Path) -> None:
    """Overwriting in place would crash every process that has the old library loaded."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{os.getpid()}.{destination.name}")
    shutil.copy(library, partial)
    partial.replace(destination)
