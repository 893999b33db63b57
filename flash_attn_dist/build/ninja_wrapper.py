"""Wraps each command that ninja runs: `ninja_wrapper.py OUTPUT CACHED COMMAND...`.

Runs the command with its messages in OUTPUT.log. On success both files go to the cache at once, as
CACHED and CACHED.log (unless CACHED is "-"), so they survive whatever happens to the build.
This is a script, and imports nothing of the package.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import uuid
from pathlib import Path

STATUS = "exit status"


def _store(file: str, destination: str) -> None:
    partial = Path(f"{destination}.{uuid.uuid4().hex}")
    shutil.copyfile(file, partial)
    partial.replace(destination)


def run(output: str, cached: str, *command: str) -> int:
    with Path(f"{output}.log").open("wb", buffering=0) as log:
        try:
            status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
            if status == 0 and cached != "-":
                _store(f"{output}.log", f"{cached}.log")
                _store(output, cached)
        except OSError as error:
            log.write(f"error: {error}\n".encode(errors="replace"))
            status = 1
        if status != 0:
            log.write(f"\n{STATUS} {status}\n".encode())
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
