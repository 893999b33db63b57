"""Copies a release's wheels under further versions, so that other projects' pins find them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from flash_attn_dist.formats.manifest import Copy, File
from flash_attn_dist.formats.wheel import record_hash


def relabel(wheel: Path, version: str, pin: str | None = None) -> Path:
    """Writes a copy beside `wheel`. An adapter's copy requires the flash-attn of version `pin`."""
    project, old, *tags = wheel.name.split("-")
    copy = wheel.with_name("-".join([project, version, *tags]))
    old_info, info = (f"{project}-{label}.dist-info/" for label in (old, version))
    rows: list[str] = []
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(copy, "w") as target:
        # RECORD lists the others, so it comes last.
        for member in sorted(source.infolist(), key=lambda m: m.filename == f"{old_info}RECORD"):
            name, content = member.filename.replace(old_info, info, 1), source.read(member)
            if name == f"{info}METADATA":
                content = _with_version(content.decode(), version, pin).encode()
            elif name == f"{info}RECORD":
                content = "".join([*rows, f"{name},,\n"]).encode()
            rows.append(f"{name},{record_hash(content)},{len(content)}\n")
            entry = zipfile.ZipInfo(name, member.date_time)
            entry.create_system, entry.external_attr = member.create_system, member.external_attr
            target.writestr(entry, content, member.compress_type)
    return copy


def _with_version(metadata: str, version: str, pin: str | None) -> str:
    metadata = re.sub(r"(?m)^Version: \S+", f"Version: {version}", metadata, count=1)
    if pin is None:
        return metadata
    return re.sub(r"(?m)^(Requires-Dist: flash-attn==)\S+", rf"\g<1>{pin}", metadata, count=1)


def make_copies(wheels: Sequence[Path], versions: Sequence[str], release: str) -> Iterator[Copy]:
    """One copy of each wheel for each version.

    Only an exact pin can name a local label, and a range would put an adapter on PyPI's project.
    So an adapter's copies each pin one version, and are numbered so that the highest pin wins.
    """
    for wheel in wheels:
        project, own_version = wheel.name.split("-")[:2]
        for number, version in enumerate(sorted(versions, key=Version), start=1):
            if project == "flash_attn":
                copy = relabel(wheel, f"{version}+{release}")
            else:
                copy = relabel(wheel, f"{own_version}.{number}", pin=f"{version}+{release}")
            yield Copy(wheel.name, File.of(copy))
