"""Backends are imported by name at first use, and Triton reads its kernels' source."""

from pathlib import Path

from PyInstaller.utils.hooks import get_package_paths

# collect_submodules would import each package, and with it torch and Triton.
_base, _package = map(Path, get_package_paths("flash_attn"))
hiddenimports = [
    ".".join(file.relative_to(_base).with_suffix("").parts).removesuffix(".__init__")
    for file in (_package / "backends").rglob("*.py")
]
module_collection_mode = "pyz+py"
