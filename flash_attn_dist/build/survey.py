"""Looks at this machine's tools, and makes the plan from what it finds.

The backend and setup.py run in one process, and share one survey so that they probe once.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from flash_attn_dist.build import requirements
from flash_attn_dist.build.gpu_code import GpuCode
from flash_attn_dist.build.host_compiler import (
    host_compilers,
    split_cxx,
    working_host,
    working_nvcc,
)
from flash_attn_dist.build.plan import (
    HostPlan,
    HostTools,
    Plan,
    PurePlan,
    Tools,
    host_plan,
    make_plan,
    pure_plan,
)
from flash_attn_dist.build.spec import destination, make_spec
from flash_attn_dist.build.toolchain import HostCompiler, Nvcc
from flash_attn_dist.build.toolkit_choice import assign_cubins, choose_toolkit
from flash_attn_dist.build.toolkits import Toolkit, find_toolkits
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import PACKAGE, package_fingerprint
from flash_attn_dist.machine import Machine, probe
from flash_attn_dist.settings import Settings

ROOT = PACKAGE.parent


class Survey:
    """`root` is where the toolkits' usual folders are looked for."""

    def __init__(self, host: Machine, settings: Settings, root: Path = Path("/")) -> None:
        settings.check()
        self.settings = settings
        self.machine = destination(host, settings)
        self.spec = make_spec(self.machine, settings)
        self._system = host.system
        self._cross = (host.system, host.arch) != (self.machine.system, self.machine.arch)
        self._root = root

    @property
    def compiles(self) -> bool:
        return not (self.spec.pure or self.settings.skip_build)

    @property
    def listed_targets(self) -> tuple[int, ...]:
        """Those that the user has named. A prebuilt wheel needs a cubin for each."""
        return self.spec.required if self.settings.archs else ()

    def plan(self) -> Plan | HostPlan | PurePlan:
        if not self.compiles:
            return pure_plan(self.spec, self.settings)
        if folder := self.settings.gpu_code_dir:
            code = GpuCode.load(folder, package_fingerprint(ROOT))
            tools = HostTools(self._host(None), requirements.find_ninja(), self._launcher())
            return host_plan(code, self.machine, self.settings, tools)
        return make_plan(self.spec, self.machine, self.settings, self._tools())

    def _tools(self) -> Tools:
        toolkits = find_toolkits(self.settings, self._root)
        if not requirements.pypi_toolkit_installed():
            toolkits.append(requirements.PYPI_TOOLKIT)
        toolkit, nvcc, passed_over = choose_toolkit(
            toolkits, self.spec, self.machine, self.settings, self._probe
        )
        return Tools(
            host=self._host(nvcc) if nvcc else None,
            ninja=requirements.find_ninja(),
            launcher=self._launcher(),
            toolkit=toolkit,
            nvcc=nvcc,
            cutlass=requirements.find_cutlass(self.settings),
            passed_over=passed_over,
        )

    def _probe(self, toolkit: Toolkit) -> Nvcc | None:
        # In a cross build CXX is for the other machine, and nvcc takes a compiler for this one.
        settings = Settings({**self.settings.environ, "CXX": ""}) if self._cross else self.settings
        hosts = host_compilers(settings, self._system)
        if toolkit.nvcc is None:
            return None
        sm = min(filter(None, assign_cubins(toolkit, self.spec, self.machine).values()))
        return working_nvcc([Nvcc(toolkit.nvcc, toolkit.version, h) for h in hosts], sm, settings)

    def _host(self, nvcc: Nvcc | None) -> HostCompiler:
        if self._cross and not self.settings.cxx:
            raise Problem(
                f"FLASH_ATTN_PLATFORM_TAG is {self.settings.platform_tag}, another kind of machine",
                fix="set CXX to a cross compiler for it",
            )
        if nvcc and not self._cross:
            return working_host([nvcc.host], self.settings)
        return working_host(host_compilers(self.settings, self.machine.system), self.settings)

    def _launcher(self) -> tuple[str, ...]:
        in_cxx = split_cxx(self.settings.cxx)[0] if self.settings.cxx else ()
        launcher = self.settings.launcher or in_cxx
        if not launcher:
            return ()
        if not (program := shutil.which(launcher[0], path=self.settings.environ.get("PATH"))):
            variable = self.settings.source("launcher") or "CXX"
            raise Problem(
                f"{variable} names {launcher[0]}, which was not found",
                fix=f"install it, or correct {variable}",
            )
        return (str(Path(program).absolute()), *launcher[1:])


@cache
def survey() -> Survey:
    return Survey(probe(), Settings())


@cache
def current_plan() -> Plan | HostPlan | PurePlan:
    return survey().plan()


def find_prebuilt(editable: bool = False) -> Path | None:
    """The wheel that stands in for this build. An editable install takes only its library."""
    settings, spec = survey().settings, survey().spec
    if spec.pure or settings.force_build or settings.gpu_code_dir:
        return None
    from flash_attn_dist.fetch.fetcher import prebuilt_wheel  # its dependencies may be missing

    listed = survey().listed_targets
    return prebuilt_wheel(ROOT, survey().machine, settings, listed, spec.disabled, editable)


def missing_tools() -> list[str]:
    plan = current_plan()
    return [] if isinstance(plan, PurePlan) else plan.missing


def insist_on_base() -> None:
    """If the build cannot even start, name the missing tools too: one command must mend all."""
    if missing := requirements.missing_base(ROOT):
        with suppress(Problem):  # a machine that cannot compile may still get a prebuilt wheel
            missing += missing_tools()
        requirements.insist_on(missing)
