"""A child of `doctor --full`: `features_child.py REPORT_FILE FIRST STEP SECONDS SYS_PATH...`.

It runs every STEP-th check from FIRST, and rewrites its report before each, since one may crash or
hang the process. It stops at an error, which may have left the GPU's context unusable. This is a
script, and imports nothing of the package.
"""

from __future__ import annotations

import faulthandler
import json
import sys
from importlib import import_module
from pathlib import Path


def main(report_file: str, first: str, step: str, seconds: str, *search_path: str) -> None:
    sys.path[:] = search_path
    selfcheck = import_module("flash_attn.selfcheck")
    names = list(selfcheck.CHECKS)[int(first) :: int(step)]
    rows = [{"feature": name, "status": "not run"} for name in names]
    try:
        for row in rows:
            row["status"] = "crashed"
            Path(report_file).write_text(json.dumps(rows))
            # This watchdog needs no GIL, so it also ends a wait for the GPU.
            faulthandler.dump_traceback_later(int(seconds), exit=True)
            row |= selfcheck.run(row["feature"])
    except Exception as error:
        row |= {"status": "failed", "note": f"{type(error).__name__}: {error}".partition("\n")[0]}
    Path(report_file).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
