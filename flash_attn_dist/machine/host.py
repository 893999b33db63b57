"""Gathers the facts of the machine that this process runs on."""

from __future__ import annotations

import platform
import sys

from flash_attn_dist.machine.amd import probe_amd
from flash_attn_dist.machine.facts import Machine
from flash_attn_dist.machine.limits import usable_cpus, usable_memory
from flash_attn_dist.machine.nvidia import probe_nvidia

_ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


def probe() -> Machine:
    arch = platform.machine().lower()
    gpus, driver = probe_nvidia()
    return Machine(
        system=sys.platform,
        arch=_ARCH_ALIASES.get(arch, arch),
        gpus=gpus,
        driver=driver,
        amd_gpus=probe_amd(),
        cpus=usable_cpus(),
        memory=usable_memory(),
    )
