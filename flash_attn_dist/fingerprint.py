"""Names the sources that a library is made from, so that one from other sources is recognised."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel has no csrc, so the build leaves the fingerprint in this file of the package.
FINGERPRINT_FILE = "fingerprint.txt"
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


def package_fingerprint() -> str:
    """The fingerprint that a library must have to serve this copy of the package."""
    stored = PACKAGE / FINGERPRINT_FILE
    return stored.read_text().strip() if stored.exists() else source_fingerprint(PACKAGE.parent)
