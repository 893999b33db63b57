"""The CPUs and memory that this process may really use: affinity, cgroups and free memory."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from flash_attn_dist.machine.facts import Machine

_ROOT = Path("/")
# The limit, the use, and the entry of memory.stat for file cache that the kernel would give back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _number(file: Path, pattern: str = r"\A(\d+)") -> int | None:
    found = re.search(pattern, _read(file), re.MULTILINE)
    return int(found[1]) if found else None


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, each of which may set a limit."""
    memberships = re.findall(r"^\d+:(.*?):/(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
    for controllers, name in memberships:
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(name)
            yield from (mount / folder for folder in (group, *group.parents))


def usable_cpus(root: Path = _ROOT) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _groups(root, "cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", r" (\d+)") or _number(group / "cpu.cfs_period_us")
        if quota and period:
            limits.append(math.ceil(quota / period))
    return min(limits)


def _free_memory(root: Path) -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[2]
    kibibytes = _number(root / "proc/meminfo", r"^MemAvailable: *(\d+)")
    return Machine.memory if kibibytes is None else kibibytes * 1024


def usable_memory(root: Path = _ROOT) -> int:
    limits = [_free_memory(root)]
    for group in _groups(root, "memory"):
        for limit_file, use_file, cache_entry in _MEMORY_FILES:
            if limit := _number(group / limit_file):
                cache = _number(group / "memory.stat", rf"^{cache_entry} (\d+)") or 0
                limits.append(limit - max((_number(group / use_file) or 0) - cache, 0))
    return max(min(limits), 0)
