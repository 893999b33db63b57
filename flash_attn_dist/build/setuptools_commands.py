"""The setuptools commands that put the library and its fingerprint into a wheel."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from setuptools import Distribution
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

from flash_attn_dist.build import report
from flash_attn_dist.build.compile import build_library
from flash_attn_dist.build.plan import PurePlan
from flash_attn_dist.build.survey import ROOT, current_plan, survey
from flash_attn_dist.fingerprint import FINGERPRINT_FILE, PACKAGE, source_fingerprint
from flash_attn_dist.formats.wheel import NO_KERNELS_TAG, build_tag
from flash_attn_dist.record import library_name
from flash_attn_dist.settings import Settings


class Project(Distribution):
    def has_ext_modules(self) -> bool:
        return survey().compiles


class Build(build):
    def get_sub_commands(self) -> list[str]:
        """The library comes first, so that its errors are not buried under a list of copies."""
        others = [name for name in super().get_sub_commands() if name != "build_ext"]
        return ["build_ext", *others]

    def run(self) -> None:
        # setuptools would pack whatever an earlier build, with other settings, left there.
        for package in Path(self.build_lib).glob("flash_attn*/"):
            shutil.rmtree(package, ignore_errors=True)
        super().run()


class BuildLibrary(build_ext):
    """Editable installs and --inplace put the library into the checkout."""

    def run(self) -> None:
        plan = current_plan()
        package = PACKAGE if self.inplace else Path(self.build_lib, PACKAGE.name)
        if not self.inplace:
            package.mkdir(parents=True, exist_ok=True)
            (package / FINGERPRINT_FILE).write_text(source_fingerprint(ROOT))
        if not isinstance(plan, PurePlan):
            build_library(
                plan, ROOT, survey().settings, package / library_name(survey().machine.system)
            )
        else:
            report.announce(plan)

    def get_outputs(self) -> list[str]:
        package = Path(self.build_lib, PACKAGE.name)
        files = (package / FINGERPRINT_FILE, package / library_name(survey().machine.system))
        return [str(file) for file in files if file.exists()]


class Wheel(bdist_wheel):
    """One wheel serves every Python. Its build tag names the CUDA major, or says: no kernels."""

    def get_tag(self) -> tuple[str, str, str]:
        platform = super().get_tag()[2]
        return "py3", "none", platform if self.root_is_pure else Settings().platform_tag or platform

    def run(self) -> None:
        plan = current_plan()
        if not isinstance(plan, PurePlan):
            self.build_number = build_tag(plan.cuda_major)
        elif not survey().spec.pure:
            self.build_number = NO_KERNELS_TAG
        super().run()


def setup_arguments() -> dict[str, Any]:
    commands = {"build": Build, "build_ext": BuildLibrary, "bdist_wheel": Wheel}
    return {"version": Settings().wheel_version, "distclass": Project, "cmdclass": commands}
