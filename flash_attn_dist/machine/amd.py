"""Asks for the AMD GPUs."""

from __future__ import annotations

import re
from pathlib import Path

from flash_attn_dist.process import output_of


def gfx_name(version: int) -> str:
    """The kernel driver's gfx_target_version as a target: 90010 is gfx90a."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def probe_amd(root: Path = Path("/")) -> tuple[str, ...]:
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")
    try:
        properties = "".join(node.read_text() for node in sorted(nodes))
    except OSError:  # a container is denied the nodes of GPUs that it was not given
        properties = ""
    versions = re.findall(r"^gfx_target_version ([1-9]\d*)", properties, re.MULTILINE)
    if versions:
        return tuple(gfx_name(int(version)) for version in versions)
    # WSL has no such folder.
    return tuple(re.findall(r"^\s*Name:\s+(gfx\w+)\s*$", output_of("rocminfo"), re.MULTILINE))
