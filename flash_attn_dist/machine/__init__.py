"""What this machine has, as plain facts. `probe` gathers them; everything else only reads them."""

from __future__ import annotations

import platform
import sys

from flash_attn_dist.machine.facts import Driver, Gpu, Machine, minimum_driver
from flash_attn_dist.machine.gpus import loaded_driver, probe_amd, probe_nvidia
from flash_attn_dist.machine.limits import usable_cpus, usable_memory

__all__ = ["Driver", "Gpu", "Machine", "loaded_driver", "minimum_driver", "probe"]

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
