"""A snapshot of the sources, and what each unit really includes.

Everything is read once, so an edit during a build cannot put an object under the wrong key.
"""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from flash_attn_dist.build.toolchain import INCLUDE_FOLDERS
from flash_attn_dist.fingerprint import digest_contents, source_files
from flash_attn_dist.kernels import Unit

# Ignores #if, and so may find more than the compiler does, but never less.
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([\w./+-]+)[">]', re.MULTILINE)


def unit_source(unit: Unit) -> tuple[str, bytes]:
    """The name and text of the file that is compiled for a unit."""
    pairs = (define.partition("=") for define in unit.defines)
    defines = (f"#define {name} {value or 1}" for name, _, value in pairs)
    # nvcc names a file's private symbols after its first function, or else after the time of day.
    lines = [*defines, f"void unit_{unit.name}() {{}}", f'#include "csrc/{unit.source}"', ""]
    return f"{unit.name}.cu", "\n".join(lines).encode()


class Snapshot:
    """File contents by their names in the workspace."""

    def __init__(self, root: Path, cutlass: Path | None) -> None:
        self.files = {name: file.read_bytes() for name, file in source_files(root).items()}
        self.fingerprint = digest_contents(self.files)
        self.host_sources = sorted(name for name in self.files if name.endswith(".cpp"))
        self._cutlass = cutlass
        self._includes: dict[str, list[str]] = {}

    def add(self, name: str, content: bytes) -> dict[str, bytes]:
        """Add a generated file. Returns what `included_by` does."""
        self.files[name] = content
        return self.included_by(name)

    def included_by(self, name: str) -> dict[str, bytes]:
        """A file, with all that it includes, however indirectly."""
        reached, pending = {name}, [name]
        while pending:
            new = set(self._headers_of(pending.pop())) - reached
            reached |= new
            pending += new
        return {name: self.files[name] for name in reached}

    def _headers_of(self, name: str) -> list[str]:
        if name not in self._includes:
            folders = (posixpath.dirname(name), *INCLUDE_FOLDERS)
            headers = [header.decode() for header in _INCLUDE.findall(self.files[name])]
            paths = (posixpath.join(folder, header) for header in headers for folder in folders)
            self._includes[name] = list(filter(self._load, map(posixpath.normpath, paths)))
        return self._includes[name]

    def _load(self, name: str) -> bool:
        folder, _, rest = name.partition("/")
        file = self._cutlass / rest if self._cutlass and folder == "cutlass" else None
        if name not in self.files and file and file.is_file():
            self.files[name] = file.read_bytes()
        return name in self.files
