"""The pinned compilers of a release wheel, which come from conda-forge: no root, no Docker."""

from __future__ import annotations

import fnmatch
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.systems import GLIBC, System
from flash_attn_dist.machine import Machine
from flash_attn_dist.release.tools import module, run
from flash_attn_dist.terminal import say

GCC = "14.3.0"


def can_build(system: System | None, machine: Machine) -> bool:
    """Linux builds for either processor; Windows needs MSVC, and so needs Windows."""
    if system is None or system.hosts(machine):
        return True
    return system.platform == machine.system == "linux"


@dataclass(frozen=True)
class Toolchain:
    system: System
    nvcc: str
    cross: bool
    cache: Path

    @property
    def prefix(self) -> Path:
        compiler = f"gcc{GCC}" if self.system.platform == "linux" else "msvc"
        return self.cache / "toolchains" / f"{self.system.name}-nvcc{self.nvcc}-{compiler}"

    @property
    def packages(self) -> list[str]:
        nvcc, conda = f"cuda-nvcc-impl={self.nvcc}", self.system.conda
        if self.system.platform == "win32":
            return [nvcc]
        return [nvcc, f"gxx_impl_{conda}={GCC}", f"sysroot_{conda}={GLIBC}"]

    @property
    def settings(self) -> dict[str, str]:
        """What points the source build at these compilers."""
        if self.system.platform == "win32":
            return {"CUDA_HOME": str(self.prefix / "Library")}
        cxx = self.prefix / "bin" / f"{self.system.arch}-conda-linux-gnu-g++"
        runtime = {"FLASH_ATTN_CUDART_DIR": str(self.prefix / "cudart")} if self.cross else {}
        return {"CUDA_HOME": str(self.prefix), "CXX": str(cxx), **runtime}

    def install(self) -> None:
        complete = self.prefix / ".complete"
        if complete.exists():
            return
        if not (micromamba := shutil.which("micromamba")):
            raise Problem(
                "micromamba is not on PATH, and a release takes its compilers from conda-forge",
                fix="install micromamba; or pass `--only local` for a wheel for this machine alone",
            )
        say(f"installing {', '.join(self.packages)} into {self.prefix}")
        shutil.rmtree(self.prefix, ignore_errors=True)  # what an interrupted install left
        create = ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        run("install the compilers", [micromamba, *create, "--prefix", self.prefix, *self.packages])
        if self.cross:
            self._add_target_runtime()
        complete.touch()

    def _add_target_runtime(self) -> None:
        """nvcc's packages hold the runtime for the processor that nvcc runs on."""
        major, minor = self.nvcc.split(".")[:2]
        project = "nvidia-cuda-runtime-cu12" if major == "12" else "nvidia-cuda-runtime"
        folder = self.prefix / "cudart"
        target = ("--no-deps", "--platform", f"manylinux2014_{self.system.arch}")
        download = module("pip", "download", *target, "-d", folder, f"{project}=={major}.{minor}.*")
        run(f"download the CUDA runtime for {self.system.arch}", download)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            for name in fnmatch.filter(wheel.namelist(), "*.a"):
                (folder / Path(name).name).write_bytes(wheel.read(name))
