"""Looks at this machine's tools, and makes the plan from what it finds.

The backend and setup.py run in one process, and share one survey so that they probe once.
"""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from flash_attn_dist.build import requirements
from flash_attn_dist.build.host_compiler import (
    explain_probe,
    host_compilers,
    split_cxx,
    try_compile,
)
from flash_attn_dist.build.plan import Plan, PurePlan, Tools, make_plan, pure_plan
from flash_attn_dist.build.spec import destination, make_spec
from flash_attn_dist.build.toolchain import Toolchain
from flash_attn_dist.build.toolkit_choice import assign_cubins, choose_toolkit
from flash_attn_dist.build.toolkits import Toolkit, find_toolkits
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import PACKAGE
from flash_attn_dist.machine import Machine, probe
from flash_attn_dist.settings import Settings


class Survey:
    """`root` is where the toolkits' usual folders are looked for."""

    def __init__(self, host: Machine, settings: Settings, root: Path = Path("/")) -> None:
        settings.check()
        self.settings = settings
        self.machine = destination(host, settings)
        self.spec = make_spec(self.machine, settings)
        self._cross_from = host.arch if host.arch != self.machine.arch else None
        self._root = root

    @property
    def compiles(self) -> bool:
        return not (self.spec.pure or self.settings.skip_build)

    def plan(self) -> Plan | PurePlan:
        if not self.compiles:
            return pure_plan(self.spec, self.settings)
        return make_plan(self.spec, self.machine, self.settings, self._tools())

    def _tools(self) -> Tools:
        toolkits = find_toolkits(self.settings, self._root)
        if not requirements.pypi_toolkit_installed():
            toolkits.append(requirements.PYPI_TOOLKIT)
        toolkit, toolchain, passed_over = choose_toolkit(
            toolkits, self.spec, self.machine, self.settings, self._probe
        )
        ninja, cutlass = requirements.find_ninja(), requirements.find_cutlass(self.settings)
        return Tools(toolkit, toolchain, ninja, cutlass, self._launcher(), passed_over)

    def _probe(self, toolkit: Toolkit) -> Toolchain | None:
        windows = self.machine.system == "win32"
        hosts = host_compilers(self.settings, windows)
        if toolkit.nvcc is None:
            return None
        sm = min(filter(None, assign_cubins(toolkit, self.spec, self.machine).values()))
        problems = []
        for host in hosts:
            toolchain = Toolchain(
                toolkit.nvcc,
                toolkit.version,
                host,
                windows,
                self._cross_from,
                self.settings.cudart_dir,
            )
            output = try_compile(toolchain, sm, self.settings.environ)
            # Red Hat's g++ comes without libstdc++.a. Only a wheel for others cannot do without.
            if "cannot find -lstdc++" in (output or "") and not self.settings.platform_tag:
                toolchain = replace(toolchain, static_cxx=False)
                output = try_compile(toolchain, sm, self.settings.environ)
            if output is None:
                return toolchain
            problems.append(explain_probe(toolchain, output, bool(self.settings.cxx)))
        raise problems[0]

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


ROOT = PACKAGE.parent


@cache
def survey() -> Survey:
    return Survey(probe(), Settings())


@cache
def current_plan() -> Plan | PurePlan:
    return survey().plan()


def missing_tools() -> list[str]:
    plan = current_plan()
    return plan.tools.missing if isinstance(plan, Plan) else []


def insist_on_base() -> None:
    """If the build cannot even start, name the missing tools too: one command must mend all."""
    if missing := requirements.missing_base(ROOT):
        with suppress(Problem):  # a machine that cannot compile may still get a prebuilt wheel
            missing += missing_tools()
        requirements.insist_on(missing)
