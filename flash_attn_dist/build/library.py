"""Compiles and links the kernel library."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flash_attn_dist.build import report, requirements
from flash_attn_dist.build.cache import BuildCache
from flash_attn_dist.build.commands import OBJECTS_FILE
from flash_attn_dist.build.execution import Execution
from flash_attn_dist.build.ninja import Step
from flash_attn_dist.build.plan import Plan
from flash_attn_dist.build.sources import Snapshot
from flash_attn_dist.build.spills import check_hot_kernels
from flash_attn_dist.build.steps import compile_steps
from flash_attn_dist.build.workspace import environment, workspace, write_files
from flash_attn_dist.errors import Problem
from flash_attn_dist.settings import Settings
from flash_attn_dist.terminal import say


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
        execution = Execution(tools.ninja, tools.toolkit.version, folder, log, environ)
        execution.run([*steps, link], plan.jobs.count)
        if settings.check_kernels:
            reports = {Path(step.output).stem: execution.messages(step) for step in steps}
            check_hot_kernels(plan.units, reports)
        _install(folder / link.output, destination)
    cache.forget_unused()


def _install(library: Path, destination: Path) -> None:
    """Overwriting in place would crash every process that has the old library loaded."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{os.getpid()}.{destination.name}")
    shutil.copy(library, partial)
    partial.replace(destination)
