"""Builds wheels into a folder. A wheel gets there only by passing the audit."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.device_code import sm_of
from flash_attn_dist.formats.manifest import File, Wheel
from flash_attn_dist.formats.systems import system_of
from flash_attn_dist.formats.wheel import library_in, read_wheel
from flash_attn_dist.machine import Machine, probe
from flash_attn_dist.matrix.model import LOCAL, Matrix, WheelSpec
from flash_attn_dist.record import BuildRecord
from flash_attn_dist.release import environment
from flash_attn_dist.release.audit import audit, insist
from flash_attn_dist.release.audit_package import (
    Package,
    adapter_faults,
    label_faults,
    package_faults,
)
from flash_attn_dist.release.compilers import Toolchain
from flash_attn_dist.release.sdist import Source, snapshot
from flash_attn_dist.release.selection import release_url
from flash_attn_dist.release.tools import module, run
from flash_attn_dist.settings import Settings
from flash_attn_dist.terminal import say

_ADAPTER = "flash_attn_3_dist"


@dataclass(frozen=True)
class WheelBuilder:
    source: Source
    machine: Machine
    folder: Path

    def is_from_these_sources(self, wheel: Path) -> bool:
        return not audit(wheel, _claim_of(wheel), self.source.root)

    def build(self, spec: WheelSpec, cibuildwheel: bool = False) -> Wheel:
        """Keeps what an earlier run left in the folder, if that still passes the audit."""
        kept = self.folder / spec.file
        if kept.is_file() and not audit(kept, spec, self.source.root):
            say(f"keeping {spec.file}")
            return _describe(spec, kept)
        settings = environment.wheel_settings(spec)
        if spec.system and spec.nvcc:
            cross = not spec.system.hosts(self.machine)
            toolchain = Toolchain(spec.system, spec.nvcc, cross, Settings().cache_dir)
            toolchain.install()
            settings |= toolchain.settings
            settings |= environment.container_settings(settings, toolchain.prefix)
        # cibuildwheel refuses to make a pure wheel.
        frontend = "cibuildwheel" if cibuildwheel and spec.system else "build"
        with self._built(spec.name, environment.neutral(os.environ) | settings, frontend) as wheel:
            return self._admit(wheel, spec)

    def build_local(self) -> Wheel:
        """The wheel that `pip install .` would compile here, with the same settings."""
        with self._built(LOCAL, {**os.environ, **environment.ALWAYS}) as wheel:
            return self._admit(wheel, _claim_of(wheel))

    def adopt(self, wheel: Path, spec: WheelSpec) -> Wheel:
        """Takes in a wheel that passed the audit on another machine, if it is of these sources."""
        insist(wheel, package_faults(wheel.name, read_wheel(wheel), Package.of(self.source.root)))
        return _describe(spec, Path(shutil.copy(wheel, self.folder)))

    def build_adapter(self) -> File:
        """The wheel of flash-attn-3."""
        env = {**os.environ, **environment.ALWAYS}
        with self._built("flash-attn-3", env, project=_ADAPTER) as wheel:
            files = read_wheel(wheel)
            insist(wheel, [*label_faults(wheel.name, files), *adapter_faults(wheel.name, files)])
            return File.of(Path(shutil.copy(wheel, self.folder)))

    @contextmanager
    def _built(
        self, name: str, env: Mapping[str, str], frontend: str = "build", project: str = "."
    ) -> Iterator[Path]:
        say(f"building {name}")
        options = {"build": ("--wheel", "--outdir"), "cibuildwheel": ("--output-dir",)}[frontend]
        with self.source.copy() as tree:
            out = tree.with_name("out")
            run(f"build {name}", module(frontend, *options, out), cwd=tree / project, env=env)
            (wheel,) = out.iterdir()
            yield wheel

    def _admit(self, wheel: Path, spec: WheelSpec) -> Wheel:
        insist(wheel, audit(wheel, spec, self.source.root))
        return _describe(spec, Path(shutil.copy(wheel, self.folder)))


@contextmanager
def open_builder(matrix: Matrix, folder: Path) -> Iterator[WheelBuilder]:
    """For the sources in the current folder."""
    folder.mkdir(parents=True, exist_ok=True)
    if (url := release_url(matrix.url, os.environ)) is None:
        say("no release URL is known, so installs from the sdist need FLASH_ATTN_WHEEL_URL")
    with snapshot(Path.cwd(), url) as source:
        yield WheelBuilder(source, probe(), folder)


def _describe(spec: WheelSpec, path: Path) -> Wheel:
    """The manifest's entry for a wheel."""
    return Wheel(spec.name, spec.index, File.of(path), _record_in(path))


def _claim_of(wheel: Path) -> WheelSpec:
    """What the wheel says of itself, for an audit where no matrix says anything."""
    if (record := _record_in(wheel)) is None:
        return WheelSpec(LOCAL)
    archs, flags = tuple(map(sm_of, record.cubins)), frozenset(record.disabled)
    return WheelSpec(LOCAL, system_of(wheel.name), nvcc=record.nvcc, archs=archs, disable=flags)


def _record_in(wheel: Path) -> BuildRecord | None:
    library = library_in(read_wheel(wheel))
    return BuildRecord.from_binary(library) if library else None
