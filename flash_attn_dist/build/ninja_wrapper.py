"""Wraps each command that ninja runs: `ninja_wrapper.py OUTPUT CACHED COMMAND...`.

Runs the command with its messages in OUTPUT.log. A fatbin also gets OUTPUT.outline: the lines of
its PTX that describe the kernels. On success these files go to the cache at once, as CACHED with
the same suffixes (unless CACHED is "-"), so they survive whatever happens to the build.
This is a script, and imports nothing of the package.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

STATUS = "exit status"
KEPT = ".kept"  # the suffix of the folder for nvcc's intermediate files
OUTLINE = ".outline"

_OUTLINE_LINE = re.compile(rb"^.*(?:\.entry |// fa_kernel ).*\n(?:\s*\.param .*\n)*", re.MULTILINE)


def suffixes(output: str) -> tuple[str, ...]:
    """Of the files that a step makes. The output is last, so that it proves the others exist."""
    return (".log", OUTLINE, "") if output.endswith(".fatbin") else (".log", "")


def _compile_fatbin(output: str, command: Sequence[str], log: IO[bytes]) -> int:
    kept = Path(output + KEPT)
    kept.mkdir(exist_ok=True)
    status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
    if status == 0:
        # Every virtual architecture has the same kernels, so any one PTX file will do.
        ptx = min(kept.glob("*.ptx"), default=kept / "missing.ptx").read_bytes()
        Path(output + OUTLINE).write_bytes(b"".join(_OUTLINE_LINE.findall(ptx)))
    shutil.rmtree(kept)
    return status


def _store(file: str, destination: str) -> None:
    partial = Path(f"{destination}.{uuid.uuid4().hex}")
    shutil.copyfile(file, partial)
    partial.replace(destination)


def run(output: str, cached: str, *command: str) -> int:
    with Path(f"{output}.log").open("wb", buffering=0) as log:
        try:
            if OUTLINE in suffixes(output):
                status = _compile_fatbin(output, command, log)
            else:
                status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
            if status == 0 and cached != "-":
                for suffix in suffixes(output):
                    _store(output + suffix, cached + suffix)
        except OSError as error:
            log.write(f"error: {error}\n".encode(errors="replace"))
            status = 1
        if status != 0:
            log.write(f"\n{STATUS} {status}\n".encode())
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
