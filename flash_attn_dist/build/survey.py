"""Looks at this machine's tools, and makes the plan from what it finds."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from flash_attn_dist.build import fitness, requirements
from flash_attn_dist.build.commands import Toolchain
from flash_attn_dist.build.host_compiler import (
    explain_probe,
    host_compilers,
    split_cxx,
    try_compile,
)
from flash_attn_dist.build.order import destination, make_order
from flash_attn_dist.build.plan import Plan, PurePlan, Tools, make_plan, pure_plan
from flash_attn_dist.build.selection import select
from flash_attn_dist.build.toolkits import Toolkit, find_toolkits
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine
from flash_attn_dist.settings import Settings


class Survey:
    """`root` is where the toolkits' usual folders are looked for."""

    def __init__(self, host: Machine, settings: Settings, root: Path = Path("/")) -> None:
        settings.check()
        self.settings = settings
        self.machine = destination(host, settings)
        self.order = make_order(self.machine, settings)
        self._cross_from = host.arch if host.arch != self.machine.arch else None
        self._root = root

    @property
    def compiles(self) -> bool:
        return not (self.order.pure or self.settings.skip_build)

    def plan(self) -> Plan | PurePlan:
        if not self.compiles:
            return pure_plan(self.order, self.settings)
        return make_plan(self.order, self.machine, self.settings, self._tools())

    def _tools(self) -> Tools:
        toolkits = find_toolkits(self.settings, self._root)
        if not requirements.pypi_toolkit_installed():
            toolkits.append(requirements.PYPI_TOOLKIT)
        toolkit, toolchain, passed_over = select(
            toolkits, self.order, self.machine, self.settings, self._prove
        )
        ninja, cutlass = requirements.find_ninja(), requirements.find_cutlass(self.settings)
        return Tools(toolkit, toolchain, ninja, cutlass, self._launcher(), passed_over)

    def _prove(self, toolkit: Toolkit) -> Toolchain | None:
        windows = self.machine.system == "win32"
        hosts = host_compilers(self.settings, windows)
        if toolkit.nvcc is None:
            return None
        sm = min(filter(None, fitness.assign_cubins(toolkit, self.order, self.machine).values()))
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
