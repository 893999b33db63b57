"""How many compilers may run at once."""

from __future__ import annotations

from dataclasses import dataclass

from flash_attn_dist.machine.facts import GIB, Machine
from flash_attn_dist.settings import Settings

MEMORY_PER_JOB = 2 * GIB  # above the peak that scripts/benchmark-build measures


@dataclass(frozen=True)
class Jobs:
    count: int
    threads: int  # of each nvcc
    reason: str


def size_jobs(machine: Machine, settings: Settings) -> Jobs:
    threads = settings.nvcc_threads or machine.cpus
    # A file has at most two front-end passes to run side by side; other threads need little.
    fitting = machine.memory // (MEMORY_PER_JOB * min(threads, 2))
    count = max(1, min(machine.cpus // threads, fitting))
    limits = f"{machine.cpus} CPUs and {machine.memory / GIB:.1f} GiB of free memory"
    if settings.max_jobs is None:
        return Jobs(count, threads, limits)
    return Jobs(settings.max_jobs, threads, f"MAX_JOBS; {limits} would suggest {count}")
