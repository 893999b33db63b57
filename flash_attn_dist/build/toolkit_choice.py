"""Picks the first toolkit that can do a build, and gives advice when none can."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from flash_attn_dist.build.host_compiler import UnfitCompiler
from flash_attn_dist.build.spec import BuildSpec
from flash_attn_dist.build.targets import FIRST_NVCC, cubin_for
from flash_attn_dist.build.toolchain import Nvcc
from flash_attn_dist.build.toolkits import Toolkit, named_nvcc
from flash_attn_dist.device_code import driver_objection
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine, minimum_driver
from flash_attn_dist.settings import Settings

OLDEST_NVCC = (12, 0)


def _dotted(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"


def assign_cubins(toolkit: Toolkit, spec: BuildSpec, machine: Machine) -> dict[int, int | None]:
    """For each target, the cubin of this toolkit that serves it."""
    present = {gpu.sm for gpu in machine.gpus}
    return {sm: cubin_for(sm, toolkit.targets, sm in present) for sm in spec.targets}


def _unbuildable(toolkit: Toolkit, spec: BuildSpec, machine: Machine) -> list[int]:
    cubins = assign_cubins(toolkit, spec, machine)
    return [sm for sm in spec.required if cubins[sm] is None]


def shortfall(sm: int) -> str:
    if sm in FIRST_NVCC:
        return f"sm_{sm} needs {_dotted(FIRST_NVCC[sm])} or later"
    return f"it knows no sm_{sm}"


def objection(toolkit: Toolkit, spec: BuildSpec, machine: Machine) -> str | None:
    if toolkit.failure:
        return f"{toolkit} does not run: {toolkit.failure}"
    if lacking := _unbuildable(toolkit, spec, machine):
        reason: str | None = shortfall(max(lacking, key=lambda sm: FIRST_NVCC.get(sm, (99, 0))))
    elif toolkit.release < OLDEST_NVCC:
        reason = f"the sources need {_dotted(OLDEST_NVCC)} or later"
    elif not any(assign_cubins(toolkit, spec, machine).values()):
        reason = "it lists no GPU targets"
    else:
        reason = driver_objection(toolkit.release[0], machine.driver)
    return reason and f"{toolkit} is release {_dotted(toolkit.release)}, and {reason}."


def _remedy(spec: BuildSpec, machine: Machine, toolkits: Sequence[Toolkit]) -> str:
    if fitting := [kit.nvcc for kit in toolkits if kit.nvcc and not objection(kit, spec, machine)]:
        return f"set CUDA_HOME to {fitting[0].parent.parent}, or unset it"
    if toolkits and any(not objection(kit, spec, machine) for kit in toolkits):
        return "unset CUDA_HOME (and CUDA_PATH), so that pip installs nvcc for the build"
    if unknown := [sm for sm in spec.required if sm not in FIRST_NVCC]:
        return f"check that sm_{unknown[0]} is meant; if so, install the newest CUDA Toolkit"
    needed = max([OLDEST_NVCC, *(FIRST_NVCC[sm] for sm in spec.required)])
    if driver_objection(needed[0], machine.driver):
        return f"update the NVIDIA driver to {minimum_driver(needed[0])} or later"
    release = max(needed, machine.driver.cuda) if machine.driver else needed
    return f"install CUDA Toolkit {_dotted(release)} and set CUDA_HOME to it"


def no_toolkit(
    spec: BuildSpec, machine: Machine, causes: Sequence[str], toolkits: Sequence[Toolkit]
) -> Problem:
    """`causes` are the objections to the toolkits that were allowed; `toolkits` are all of them."""
    lacking = {sm for kit in toolkits for sm in _unbuildable(kit, spec, machine)}
    gpus = {gpu.sm: f"the {gpu}" for gpu in machine.gpus}
    wanted = ", ".join(gpus.get(sm, f"sm_{sm}") for sm in sorted(lacking or spec.targets))
    notes = []
    if machine.driver:
        limit = _dotted(machine.driver.cuda)
        notes = [f'nvidia-smi\'s "CUDA Version: {limit}" describes the driver, not the compiler.']
    return Problem(
        f"cannot build for {wanted}", *causes, *notes, fix=_remedy(spec, machine, toolkits)
    )


# Gives a toolkit's working nvcc (None before it is installed), or raises Problem.
Probe = Callable[[Toolkit], Nvcc | None]


def choose_toolkit(
    toolkits: Sequence[Toolkit], spec: BuildSpec, machine: Machine, settings: Settings, probe: Probe
) -> tuple[Toolkit, Nvcc | None, list[str]]:
    """The choice, and why each toolkit before it was passed over. CUDA_HOME allows only its own."""
    named = named_nvcc(settings)
    allowed = [toolkit for toolkit in toolkits if named in (None, toolkit.nvcc)]
    causes: list[str] = []
    broken: dict[Toolkit, Problem] = {}
    for toolkit in allowed:
        if reason := objection(toolkit, spec, machine):
            causes.append(reason)
            continue
        refusers = (kit for kit, problem in broken.items() if isinstance(problem, UnfitCompiler))
        if toolkit.nvcc is None and any(kit.release >= toolkit.release for kit in refusers):
            continue
        try:
            return toolkit, probe(toolkit), causes
        except Problem as problem:
            broken[toolkit] = problem
            causes.append(" ".join([f"{problem.what}.", *problem.causes]))
    if broken:
        raise next(iter(broken.values()))
    if named:
        variable = settings.source("cuda_home")
        causes.append(f"{variable} names it." if allowed else f"{variable} has no {named}.")
    raise no_toolkit(spec, machine, causes or ["No nvcc was found."], toolkits)
