"""Names the sources that a library is made from, so that one from other sources is recognised."""

from __future__ import annotations

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parent
# A wheel has no csrc, so the build leaves the fingerprint in this file of the package.
FINGERPRINT_FILE = "fingerprint.txt"
_SUFFIXES = {".h", ".hpp", ".cuh", ".cu", ".cpp", ".inc"}


def source_files(root: Path) -> dict[str, Path]:
    """The files that decide what a library does, by name, without editors' leftovers."""
    found = (file for file in (root / "csrc").rglob("[!.]*") if file.suffix in _SUFFIXES)
    files = [*found, root / "flash_attn_dist/kernels.py"]
    return dict(sorted((file.relative_to(root).as_posix(), file) for file in files))


def content_digest(file: Path) -> str:
    """Ignores line endings, which git changes on Windows."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def source_fingerprint(root: Path) -> str:
    """The fingerprint of a checkout or an unpacked sdist."""
    lines = (f"{content_digest(file)} {name}\n" for name, file in source_files(root).items())
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]


def package_fingerprint() -> str:
    """The fingerprint that a library must have to serve this copy of the package."""
    stored = PACKAGE / FINGERPRINT_FILE
    return stored.read_text().strip() if stored.exists() else source_fingerprint(PACKAGE.parent)
