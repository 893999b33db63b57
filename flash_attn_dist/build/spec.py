"""A build's spec: what the settings and the machine ask for, before any compiler is consulted."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from flash_attn_dist import kernels
from flash_attn_dist.build.targets import HOPPER, RELEASE_TARGETS, names, parse_entry
from flash_attn_dist.device_code import OLDEST_SM, can_have
from flash_attn_dist.errors import Problem
from flash_attn_dist.machine import Machine
from flash_attn_dist.settings import DISABLE_PREFIX, Settings


@dataclass(frozen=True)
class BuildSpec:
    required: tuple[int, ...] = ()  # failing to build one of these is an error
    optional: tuple[int, ...] = ()  # defaults, built if the compiler knows them
    skipped: dict[int, str] = field(default_factory=dict)  # with the reason
    disabled: frozenset[str] = frozenset()  # the flags that leave something out
    pure: str = ""  # why the wheel has no library, if it has none

    @property
    def targets(self) -> tuple[int, ...]:
        return (*self.required, *self.optional)


def destination(machine: Machine, settings: Settings) -> Machine:
    """The machine to build for. A wheel with a platform tag is for others: no local GPU counts."""
    if not settings.platform_tag:
        return machine
    arch = "aarch64" if settings.platform_tag.endswith(("aarch64", "arm64")) else "x86_64"
    system = "win32" if settings.platform_tag.startswith("win") else machine.system
    return replace(machine, system=system, arch=arch, gpus=(), driver=None, amd_gpus=())


def _needs_no_library(machine: Machine, settings: Settings) -> str:
    on_triton = "AMD GPUs run on the Triton family, which is compiled at first use"
    if settings.build_target == "cuda":
        return ""
    if settings.build_target == "rocm":
        return f"BUILD_TARGET is rocm: {on_triton}"
    if settings.triton_amd:
        return f"FLASH_ATTENTION_TRITON_AMD_ENABLE is set: {on_triton}"
    # Images set TORCH_CUDA_ARCH_LIST for everything, but our own variable is a request for CUDA.
    if (
        machine.amd_gpus
        and not machine.gpus
        and settings.source("archs") != "FLASH_ATTN_CUDA_ARCHS"
    ):
        return f"this machine has a {machine.amd_gpus[0]} and no NVIDIA GPU: {on_triton}"
    # CUDA projects use GPU_ARCHS too, for their own targets.
    names_amd = any(word.lower().startswith("gfx") for word in settings.amd_archs or ())
    if names_amd and not (machine.gpus or settings.archs):
        return f"{settings.source('amd_archs')} names AMD targets: {on_triton}"
    if machine.system not in ("linux", "win32"):
        return f"there is no CUDA for {machine.system}, where the reference family runs"
    return ""


def _listed(machine: Machine, settings: Settings) -> tuple[set[int], set[int]]:
    """The required and the optional targets."""
    present = {gpu.sm for gpu in machine.gpus}
    required, optional = set[int](), set[int]()
    words = [word for word in settings.archs or () if word.lower() != "+ptx"]
    for word in words or ["native" if present else "release"]:
        if word.lower() in ("release", "all", "common"):
            optional.update(sm for sm in RELEASE_TARGETS if can_have(machine.arch, sm))
        elif word.lower() == "native" and not present:
            raise Problem(
                f"{settings.source('archs')} says `native`, but this machine shows no NVIDIA GPU",
                fix="name the GPUs that will run it, as in FLASH_ATTN_CUDA_ARCHS='80;90'",
            )
        elif entry := present if word.lower() == "native" else parse_entry(word):
            required.update(entry)
        else:
            raise Problem(
                f"{settings.source('archs')} holds {word[:40]!r}, which is not a GPU target",
                fix="list compute capabilities, as in '80;90' or '8.6 12.0+PTX', or say `native`",
            )
    return required, optional - required


def _with_flags(spec: BuildSpec, flags: frozenset[str]) -> BuildSpec:
    disabled = kernels.effective_flags(flags, [HOPPER] if "SM80" in flags else spec.targets)
    others = tuple(sm for sm in spec.targets if sm != HOPPER)
    if "SM80" not in flags:
        return replace(spec, disabled=disabled)
    flag = DISABLE_PREFIX + "SM80"
    if HOPPER not in spec.targets:
        raise Problem(
            f"{flag} leaves nothing to build",
            f"It keeps only sm_90, and the targets are {names(others)}.",
            fix=f"unset {flag}",
        )
    return BuildSpec(
        required=(HOPPER,),
        skipped=spec.skipped | dict.fromkeys(others, f"{flag} keeps only Hopper"),
        disabled=disabled | {"SM80"},
    )


def make_spec(machine: Machine, settings: Settings) -> BuildSpec:
    if reason := _needs_no_library(machine, settings):
        return BuildSpec(pure=reason)
    required, optional = _listed(machine, settings)
    old = sorted(sm for sm in required if sm < OLDEST_SM)
    skipped = dict.fromkeys(old, "GPUs before sm_75 run on the Triton or the reference family")
    spec = BuildSpec(tuple(sorted(required - set(old))), tuple(sorted(optional)), skipped)
    if spec.targets:
        return _with_flags(spec, settings.disabled)
    if native := [gpu for gpu in machine.gpus if gpu.sm >= OLDEST_SM]:
        raise Problem(
            f"{settings.source('archs')} lists only {names(tuple(old))}, which have no kernels",
            f"The {native[0]} in this machine would have none either.",
            fix="set FLASH_ATTN_CUDA_ARCHS=native",
        )
    return replace(spec, pure="every target is older than sm_75")
