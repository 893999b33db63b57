"""Picks the first toolkit and host compiler that can build the order and really work together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flash_attn_dist.build import fitness
from flash_attn_dist.build.commands import Toolchain
from flash_attn_dist.build.host_compiler import UnfitCompiler
from flash_attn_dist.build.order import Order
from flash_attn_dist.build.toolkits import Toolkit, named_nvcc
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine
from flash_attn_dist.settings import Settings

# Gives a toolkit's working toolchain (None before it is installed), or raises Problem.
Prover = Callable[[Toolkit], Toolchain | None]


def select(
    toolkits: Sequence[Toolkit], order: Order, machine: Machine, settings: Settings, prove: Prover
) -> tuple[Toolkit, Toolchain | None, list[str]]:
    """The choice, and why each toolkit before it was passed over. CUDA_HOME allows only its own."""
    named = named_nvcc(settings)
    allowed = [toolkit for toolkit in toolkits if named in (None, toolkit.nvcc)]
    causes: list[str] = []
    broken: dict[Toolkit, Problem] = {}
    for toolkit in allowed:
        if objection := fitness.objection(toolkit, order, machine):
            causes.append(objection)
            continue
        refusers = (kit for kit, problem in broken.items() if isinstance(problem, UnfitCompiler))
        if toolkit.nvcc is None and any(kit.release >= toolkit.release for kit in refusers):
            continue
        try:
            return toolkit, prove(toolkit), causes
        except Problem as problem:
            broken[toolkit] = problem
            causes.append(" ".join([f"{problem.what}.", *problem.causes]))
    if broken:
        raise next(iter(broken.values()))
    if named:
        variable = settings.source("cuda_home")
        causes.append(f"{variable} names it." if allowed else f"{variable} has no {named}.")
    raise fitness.no_toolkit(order, machine, causes or ["No nvcc was found."], toolkits)
