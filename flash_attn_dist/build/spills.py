"""Reads ptxas' report for what silently slows a hot kernel. Users' builds do not run this."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from flash_attn_dist.errors import Problem
from flash_attn_dist.kernels import Code, Unit

_PROPERTIES = re.compile(r"Function properties for (\S+)\s+.*?(\d+) bytes spill stores")
_SERIALISED = re.compile(r"wgmma\S* instructions are serialized (.*?) in (?:the )?function '(\S+)'")
# Variant<Element, HeadDim, ValueDim, Modified = true> of csrc/shared/instances.cuh, mangled.
_MODIFIED = re.compile(r"7VariantI\w+?Li\d+ELi\d+ELb1E")


def _faults(report: str) -> Iterator[tuple[str, str]]:
    for symbol, spilled in _PROPERTIES.findall(report):
        if int(spilled):
            yield symbol, f"spills {spilled} bytes"
    for reason, symbol in _SERIALISED.findall(report):
        yield symbol, f"has its wgmma instructions serialised {reason}"


def check_hot_kernels(units: Sequence[Unit], reports: Mapping[str, str]) -> None:
    """Hot kernels are those of the Hopper family, without the variants for modified scores."""
    faults = [
        f"{unit.name} {fault} ({symbol})"
        for unit in units
        if unit.code is Code.HOPPER
        for symbol, fault in _faults(reports[unit.name])
        if not _MODIFIED.search(symbol)
    ]
    if faults:
        fix = "lower their use of registers, or unset FLASH_ATTN_CHECK_KERNELS"
        raise Problem("ptxas has slowed down hot kernels", *faults, fix=fix)
