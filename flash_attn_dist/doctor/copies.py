"""Finds every installed flash-attn, and the files of ours that something else has changed."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from flash_attn_dist.formats.wheel import record_hash

_MODULES = ("flash_attn", "flash_attn_dist", "flash_attn_2_cuda")


@dataclass(frozen=True)
class Copy:
    """A folder on the import path that holds the package flash_attn."""

    folder: Path
    versions: tuple[str, ...]  # of each flash-attn distribution recorded there
    ours: bool  # and not FlashAttention's
    checkout: bool


@dataclass(frozen=True)
class Damage:
    file: str
    by: str | None  # the distribution that claims it too


def origins() -> dict[str, Path]:
    """The file that an import of each of our top-level modules would run. Imports nothing."""
    specs = {name: find_spec(name) for name in _MODULES}
    return {name: Path(spec.origin) for name, spec in specs.items() if spec and spec.origin}


def _name(distribution: metadata.Distribution) -> str:
    return re.sub(r"[-_.]+", "-", distribution.name or "").lower()


def _distributions(folder: Path) -> list[metadata.Distribution]:
    return list(metadata.distributions(path=[str(folder)]))


def find_copies(winner: Path | None, search_path: Sequence[str] = sys.path) -> list[Copy]:
    """In the order of import. `winner`, which may be an editable install's, comes first."""
    folders = [*([winner.parent.parent] if winner else []), *map(Path, search_path)]
    return [
        Copy(
            folder,
            tuple(sorted(d.version for d in _distributions(folder) if _name(d) == "flash-attn")),
            ours=(folder / "flash_attn_dist").is_dir(),
            checkout=(folder / "setup.py").exists() and (folder / "csrc").is_dir(),
        )
        for folder in dict.fromkeys(folder.resolve() for folder in folders)
        if (folder / "flash_attn/__init__.py").is_file()
    ]


def _changed_files(distribution: metadata.Distribution, folder: Path) -> Iterator[str]:
    # Distribution.files would hide the deleted ones.
    record = distribution.read_text("RECORD") or ""
    for name, recorded in re.findall(r"^(flash_attn\w*[/.].*),(sha256=[\w-]+)", record, re.M):
        file = folder / name
        if not file.is_file() or record_hash(file.read_bytes()) != recorded:
            yield name


def find_damage(folder: Path) -> list[Damage]:
    """The files of our distribution in `folder` that are no longer as it installed them."""
    records = {d: "\n" + (d.read_text("RECORD") or "") for d in _distributions(folder)}

    def claimant(name: str, besides: metadata.Distribution) -> str | None:
        others = (d for d in records if d is not besides and f"\n{name}," in records[d])
        return next((f"{d.name} {d.version}" for d in others), None)

    ours = (d for d in records if "\nflash_attn_dist/" in records[d])
    return [Damage(name, claimant(name, d)) for d in ours for name in _changed_files(d, folder)]
