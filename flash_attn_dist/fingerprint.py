"""Hashes the sources of a library or a wheel, so that one from other sources is recognised."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel has no csrc, so the build leaves the fingerprint in this file of the package.
FINGERPRINT_FILE = "fingerprint.txt"
HEADER_SOURCE = "csrc/include/flash_attn.h"
_SUFFIXES = {".h", ".hpp", ".cuh", ".cu", ".cpp", ".inc"}


def source_files(root: Path) -> dict[str, Path]:
    """The files that decide what a library does, by name, without editors' leftovers."""
    found = (file for file in (root / "csrc").rglob("[!.]*") if file.suffix in _SUFFIXES)
    files = [*found, root / "flash_attn_dist/kernels.py"]
    return {file.relative_to(root).as_posix(): file for file in files}


def digest_contents(contents: Mapping[str, bytes]) -> str:
    """Names these files by their names and bytes. Ignores line endings, which git may change."""
    total = hashlib.sha256()
    for name, content in sorted(contents.items()):
        total.update(name.encode() + hashlib.sha256(content.replace(b"\r\n", b"\n")).digest())
    return total.hexdigest()[:16]


def digest(files: Mapping[str, Path]) -> str:
    return digest_contents({name: file.read_bytes() for name, file in files.items()})


def source_fingerprint(root: Path) -> str:
    """The fingerprint of a checkout or an unpacked sdist."""
    return digest(source_files(root))


def has_sources(root: Path) -> bool:
    """Whether this is a checkout or an unpacked sdist, and not an installed wheel."""
    return (root / HEADER_SOURCE).exists()


def package_fingerprint(root: Path = PACKAGE.parent) -> str:
    """The fingerprint that a library must have to serve the copy of the package in `root`."""
    stored = root / PACKAGE.name / FINGERPRINT_FILE
    return stored.read_text().strip() if stored.exists() else source_fingerprint(root)


TEMPLATES = "flash_attn_dist/site/templates/"
_MODULES = ("flash_attn_2_cuda.py", "flash_attn/**/[!.]*.py", "flash_attn_dist/**/[!.]*.py")


def package_files(root: Path) -> dict[str, Path]:
    """The Python files and page templates that a wheel holds, by their name in it."""
    files = (file for pattern in (*_MODULES, f"{TEMPLATES}[!.]*") for file in root.glob(pattern))
    return {file.relative_to(root).as_posix(): file for file in files}


def wheel_sources(root: Path) -> str:
    """Covers the Python files too. It is the same for a checkout and for its unpacked sdist."""
    packaging = {name: root / name for name in ("pyproject.toml", "setup.py")}
    return digest(source_files(root) | package_files(root) | packaging)
