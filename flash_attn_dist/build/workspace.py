"""The temporary folder in which the commands of `commands` run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from flash_attn_dist.build.commands import Toolchain, survives_nvcc


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For compilers: temporary files stay in the workspace, and messages are ones we can read."""
    return {**environ, "TMPDIR": ".", "LC_ALL": "C"}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def workspace(toolchain: Toolchain) -> Iterator[Path]:
    usable = toolchain.windows or survives_nvcc(os.path.realpath(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(prefix="flash-attn-", dir=None if usable else "/tmp") as name:
        folder = Path(name)
        for link, target in toolchain.links.items():
            (folder / link).symlink_to(target)
        write_files(folder, toolchain.files)
        yield folder
