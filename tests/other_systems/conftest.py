import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

from tests.stand_in.builds import *  # noqa: F403


@dataclass(frozen=True)
class System:
    tag: str
    library_name: str
    cxx: Path
    emulator: tuple
    environ: dict

    def settings(self, build):
        """For a build around that one's GPU code."""
        return {
            "FLASH_ATTN_GPU_CODE_DIR": str(build.gpu_code),
            "FLASH_ATTN_PLATFORM_TAG": self.tag,
            "CXX": str(self.cxx),
        }


def _emulator(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


@pytest.fixture(scope="session")
def arm(provided):
    qemu, cross = _emulator("qemu-aarch64"), provided("TEST_CROSS_COMPILERS")
    emulator = (qemu, "-L", cross / "aarch64-conda-linux-gnu/sysroot")
    cxx = cross / "bin/aarch64-conda-linux-gnu-g++"
    return System("manylinux_2_28_aarch64", "libflash_attn.so", cxx, emulator, dict(os.environ))


@pytest.fixture(scope="session")
def windows(provided, shared_folder):
    wine, cross = _emulator("wine"), provided("TEST_CROSS_COMPILERS")
    # Linux's paths and settings would mislead a Windows program.
    environ = {name: os.environ[name] for name in ("HOME", "PATH")} | {
        "WINEPREFIX": str(shared_folder / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b",  # Python's own has functions that Wine's lacks
        "KMP_AFFINITY": "disabled",  # for torch's OpenMP
        "LANG": "C.UTF-8",
    }
    with FileLock(shared_folder / "wine.lock"):
        if not (shared_folder / "wine").exists():
            version = ("reg", "add", r"HKCU\Software\Wine", "/v", "Version", "/d", "win10")
            subprocess.run([wine, *version], env=environ, check=True, capture_output=True)
    cxx = cross / "bin/x86_64-w64-mingw32-g++"
    return System("win_amd64", "flash_attn.dll", cxx, (wine,), environ)
