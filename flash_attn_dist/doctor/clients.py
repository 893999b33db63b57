"""Finds installed libraries whose version check turns this flash-attn down.

Their limits are read from their source text, since importing one is slow and may fail.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from flash_attn_dist import INTERFACE_VERSION, RELEASE, remedies
from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.installed import Installed
from flash_attn_dist.settings import Settings
from flash_attn_dist.support.values import numbers

# Those of the matrix's versions to try for a client, in order. A test keeps the two in step.
FALLBACK_VERSIONS = (INTERFACE_VERSION, "2.8.2", "2.7.4.post1")
_XFORMERS_SWITCH = "XFORMERS_IGNORE_FLASH_VERSION_CHECK"


@dataclass(frozen=True)
class Gate:
    """A client's upper limit on the version of flash-attn."""

    client: str  # its name and version
    limit: str
    inclusive: bool = True
    sees_local_label: bool = False  # and so takes 2.8.3+0.2.0 to be above 2.8.3
    reads_module: bool = False  # flash_attn.__version__, which has only three numbers

    def admits(self, version: str) -> bool:
        public, _, label = version.partition("+")
        seen = numbers(public)[:3] if self.reads_module else numbers(public)
        order = (seen, bool(label) and self.sees_local_label)
        limit = (numbers(self.limit), False)
        return order <= limit if self.inclusive else order < limit


def _source(project: str, *patterns: str, path: Sequence[str]) -> tuple[str, str]:
    """The project's name with its version, and the text of these files of it."""
    for found in metadata.distributions(name=project, path=list(path)):
        root = Path(str(found.locate_file("")))
        files = (file for pattern in patterns for file in root.glob(pattern))
        return f"{project} {found.version}", "".join(f.read_text("utf-8", "replace") for f in files)
    return project, ""


def find_gates(path: Sequence[str]) -> Iterator[Gate]:
    folder = "transformer_engine/pytorch"
    patterns = (f"{folder}/attention.py", f"{folder}/**/dot_product_attention/*.py")
    client, text = _source("transformer-engine", *patterns, path=path)
    if limit := re.search(r'max_version = PkgVersion\("(\d+(?:\.\d+)+(?:\.post\d+)?)"\)', text):
        yield Gate(
            client,
            limit[1],
            inclusive=not re.search(r"version < \S*max_version", text),
            sees_local_label='get_pkg_version("flash-attn")).public' not in text,
        )
    client, text = _source("xformers", "xformers/ops/fmha/flash.py", path=path)
    if limit := re.search(r"FLASH_VER_LAST = \D*(\d+)\D+(\d+)\D+(\d+)", text):
        inclusive = ">= FLASH_VER_LAST" not in text
        yield Gate(client, ".".join(limit.groups()), inclusive, reads_module=True)


def refusals(gates: Sequence[Gate], installed: Installed, settings: Settings) -> Iterator[Problem]:
    for gate in gates:
        if not installed.version or gate.admits(installed.version):
            continue
        if gate.reads_module and settings.environ.get(_XFORMERS_SWITCH) == "1":
            continue
        suiting = (v for v in FALLBACK_VERSIONS if gate.admits(f"{v}+{RELEASE}"))
        upgrade = f"upgrade {gate.client.split()[0]}"
        fix = next((remedies.install_as(installed, version) for version in suiting), upgrade)
        yield Problem(
            f"{gate.client} does not accept flash-attn {installed.version}",
            f"It takes versions {'up to' if gate.inclusive else 'below'} {gate.limit}.",
            fix=fix,
        )
