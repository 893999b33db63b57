"""What a build takes from PyPI, and which of it is missing."""

from __future__ import annotations

import ast
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from flash_attn_dist.build.toolkits import Toolkit
from flash_attn_dist.errors import Problem
from flash_attn_dist.remedies import command_line
from flash_attn_dist.settings import Settings
from flash_attn_dist.support.process import output_of
from flash_attn_dist.support.values import numbers

NINJA = "ninja>=1.10"
CUTLASS = "nvidia-cutlass==4.2.0.0"
# Without nvvm and crt, pip mixes releases and ptxas fails.
NVCC = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"
PYPI_TOOLKIT = Toolkit(
    None, "13.0.88", frozenset({75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121})
)
_NVCC_PARTS = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")


def _installed(name: str) -> metadata.Distribution | None:
    """Inside a hook, newer pips answer every name with the source tree's own egg-info first."""
    found = metadata.distributions(name=name)
    return next((d for d in found if (d.name or "").lower().replace("_", "-") == name), None)


def _version(name: str) -> tuple[int, ...]:
    """The installed release, or nothing."""
    distribution = _installed(name)
    return numbers(distribution.version) if distribution else ()


def missing_base(root: Path) -> list[str]:
    """The unmet entries of [build-system].requires, which --no-build-isolation does not install.

    Python 3.10 has no TOML parser, and `packaging` may be among the missing.
    """
    text = (root / "pyproject.toml").read_text(encoding="utf-8")
    listed = ast.literal_eval(re.findall(r"^requires = (\[.*?\])", text, re.M | re.S)[0])
    bounds = {entry: entry.partition(">=") for entry in listed}
    return [
        entry
        for entry, (name, _, least) in bounds.items()
        if _version(name) < numbers(least or "0")
    ]


def pypi_toolkit_installed() -> bool:
    return all(_version(f"nvidia-{part}")[:2] == PYPI_TOOLKIT.release for part in _NVCC_PARTS)


def find_ninja() -> str | None:
    """On PATH or beside this Python. It must run: pip's isolation breaks an outer venv's script."""
    found = (shutil.which("ninja", path=path) for path in (None, sysconfig.get_path("scripts")))
    return next((ninja for ninja in found if ninja and output_of(ninja, "--version")), None)


def find_cutlass(settings: Settings) -> Path | None:
    """The folder that holds cute/ and cutlass/."""
    if folder := settings.cutlass_dir:
        for include in (folder, folder / "include", folder / "cutlass_library/source/include"):
            if (include / "cute/tensor.hpp").is_file():
                return include
        raise Problem(
            f"FLASH_ATTN_CUTLASS_DIR is {folder}, which has no include/cute/tensor.hpp",
            fix="set it to a checkout of CUTLASS 4.2, or unset it",
        )
    name, _, version = CUTLASS.partition("==")
    cutlass = _installed(name)
    if cutlass is None or cutlass.version != version:
        return None
    return Path(str(cutlass.locate_file("cutlass_library/source/include")))


def cutlass_release(include: Path) -> str | None:
    """Like "4.2.0", as the headers in this folder give it."""
    file = include / "cutlass/version.h"
    text = file.read_text("utf-8", "replace") if file.is_file() else ""
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text)) or None


def insist_on(missing: Sequence[str]) -> None:
    """Stop with the one command that installs all that is missing."""
    if missing:
        raise Problem(
            f"the build needs {', '.join(missing)}",
            "pip installs these by itself, but not with --no-build-isolation or for setup.py.",
            fix=command_line([sys.executable, "-m", "pip", "install", *missing]),
        )
