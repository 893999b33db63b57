"""Raises the release's number in every file that holds it."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.version import Version

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.manifest import RELEASE_NUMBER

_DECLARATION = "flash_attn_dist/__init__.py"
_FILES = (_DECLARATION, "flash_attn_[0-9]_dist/pyproject.toml", "README.md", "docs/*.md")
# In a version, a URL, a tag or the declaration. A bare number in a sentence means that release.
_BEFORE = r'(\+|%2B|/v?|RELEASE = ")'


def bump(root: Path, release: str) -> list[Path]:
    """Returns the files that changed."""
    declaration = root / _DECLARATION
    if not declaration.is_file():
        raise Problem(f"{root} holds no flash-attn sources", fix="run this in the source folder")
    (old,) = re.findall(r'RELEASE = "(.*)"', declaration.read_text(encoding="utf-8"))
    new = release.strip().removeprefix("v")
    if not re.fullmatch(RELEASE_NUMBER, new) or Version(new) <= Version(old):
        raise Problem(
            f"{release!r:.40} is not a later release than {old}",
            fix="give three numbers with dots between them, such as 1.2.3",
        )
    mention = re.compile(rf"{_BEFORE}{re.escape(old)}(?![0-9])".encode())
    changed = []
    for file in (file for pattern in _FILES for file in sorted(root.glob(pattern))):
        content, count = mention.subn(rf"\g<1>{new}".encode(), file.read_bytes())
        if count:
            file.write_bytes(content)
            changed.append(file)
    return changed
