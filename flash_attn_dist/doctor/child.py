"""The doctor's child process: `child.py REPORT_FILE HEAD_DIM SYS_PATH...`.

It alone loads torch and flash_attn. It rewrites its report after each stage, since either may
crash the process. This is a script, and imports nothing of the package.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

# A shorter call would get the short kernels, and so not try the GPU's own family.
ROWS, HEADS = 320, 2


def _stages(head_dim: int) -> Iterator[dict[str, Any]]:
    torch = import_module("torch")
    on_gpu = torch.cuda.is_available()
    yield {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "device": torch.cuda.get_device_name() if on_gpu else None,
        "sm": int("{}{}".format(*torch.cuda.get_device_capability())) if on_gpu else None,
    }
    with suppress(RuntimeError):  # the cuDNN on the loader's path is older than torch's own
        yield {"cudnn": torch.backends.cudnn.version() if on_gpu else None}
    flash_attn = import_module("flash_attn")
    old_gpu = on_gpu and not torch.version.hip and torch.cuda.get_device_capability() < (8, 0)
    forced = os.environ.get("FLASH_ATTN_BACKEND", "").strip().lower()
    inputs = torch.randn(3, 1, ROWS, HEADS, head_dim, generator=torch.Generator().manual_seed(0))
    inputs = inputs.to(torch.float16 if old_gpu or forced == "turing" else torch.bfloat16)
    with flash_attn.record_kernels() as kernels:
        out = flash_attn.flash_attn_func(*inputs.to("cuda" if on_gpu else "cpu"))
    q, k, v = inputs.double().transpose(2, 3)
    expected = ((q @ k.mT / head_dim**0.5).softmax(-1) @ v).transpose(1, 2)
    yield {"backend": kernels[0].family, "error": (out.cpu() - expected).abs().max().item()}


def main(report_file: str, head_dim: str, *search_path: str) -> None:
    sys.path[:] = search_path
    report: dict[str, Any] = {}
    try:
        for stage in _stages(int(head_dim)):
            report |= stage
            Path(report_file).write_text(json.dumps(report))
    except Exception as error:
        report["failure"] = f"{type(error).__name__}: {error}"
        Path(report_file).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
