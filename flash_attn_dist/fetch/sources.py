"""Names every source of a wheel. A library's fingerprint covers only what is compiled."""

from __future__ import annotations

from pathlib import Path

from flash_attn_dist.fingerprint import digest, source_files

_MODULES = ("flash_attn_2_cuda.py", "flash_attn/**/[!.]*.py", "flash_attn_dist/**/[!.]*.py")


def python_modules(root: Path) -> dict[str, Path]:
    """The Python files that a wheel holds, by their name in it."""
    files = (file for pattern in _MODULES for file in root.glob(pattern))
    return {file.relative_to(root).as_posix(): file for file in files}


def wheel_sources(root: Path) -> str:
    """The same for a checkout and for its unpacked sdist, whatever the stamp."""
    packaging = {name: root / name for name in ("pyproject.toml", "setup.py")}
    return digest(source_files(root) | python_modules(root) | packaging)
