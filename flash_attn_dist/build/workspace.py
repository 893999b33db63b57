"""The temporary folder in which the commands of `commands` run."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from flash_attn_dist.build.commands import EXPORTS, EXPORTS_FILE, Toolchain


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For compilers: temporary files stay in the workspace, and messages are ones we can read."""
    return {**environ, "TMPDIR": ".", "LC_ALL": "C"}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def workspace(toolchain: Toolchain) -> Iterator[Path]:
    # nvcc puts the folder's real path between double quotes in shell commands.
    unsafe = os.name == "posix" and re.search(r'["$`\\]', os.path.realpath(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(prefix="flash-attn-", dir="/tmp" if unsafe else None) as name:
        folder = Path(name)
        for link, target in toolchain.links.items():
            (folder / link).symlink_to(target)
        (folder / EXPORTS_FILE).write_text(EXPORTS)
        yield folder
