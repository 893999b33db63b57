"""Finished objects and logs, kept between builds in the user's cache."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import digest_contents
from flash_attn_dist.settings import Settings

KEPT_DAYS = 30
# These change a compiler's output from outside its command line.
_COMPILER_VARIABLES = (
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "CL",
)


def object_key(
    versions: str,
    command: Sequence[str],
    files: Mapping[str, bytes],
    environ: Mapping[str, str],
) -> str:
    """Names the tools by their versions, since pip installs them in a new folder for each build."""
    variables = [environ.get(name) for name in _COMPILER_VARIABLES]
    recipe = (versions, command[1:], variables)
    return digest_contents({**files, "": ascii(recipe).encode()})


class BuildCache:
    def __init__(self, settings: Settings) -> None:
        self.objects = settings.cache_dir / "objects"
        self.logs = settings.cache_dir / "logs"
        try:
            for folder in (self.objects, self.logs):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise Problem(
                f"cannot write to the cache, {settings.cache_dir}",
                error.strerror or str(error),
                fix="set FLASH_ATTN_CACHE_DIR to a folder that you can write to",
            ) from None

    def new_log(self) -> Path:
        return self.logs / f"build-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"

    def forget_unused(self) -> None:
        """Delete what no build has used for KEPT_DAYS."""
        oldest = time.time() - KEPT_DAYS * 24 * 3600
        for file in (*self.objects.iterdir(), *self.logs.iterdir()):
            with suppress(OSError):  # another build may be doing the same
                if file.stat().st_mtime < oldest:
                    file.unlink()
