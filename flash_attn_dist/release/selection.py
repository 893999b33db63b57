"""Decides which wheels a run builds, and which URL it stamps into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flash_attn_dist import RELEASE
from flash_attn_dist.build.spec import make_spec
from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import public_address
from flash_attn_dist.machine import Machine
from flash_attn_dist.matrix.model import LOCAL, Matrix, WheelSpec
from flash_attn_dist.matrix.yaml_node import suggestion
from flash_attn_dist.release.compilers import can_build
from flash_attn_dist.settings import Settings


def release_url(template: str | None, environ: Mapping[str, str]) -> str | None:
    """None where the template needs a repository and there is none: no URL is guessed."""
    if template is None:
        return None
    url = template.replace("{release}", RELEASE)
    owner, _, repository = environ.get("GITHUB_REPOSITORY", "").partition("/")
    if repository:
        url = url.replace("{owner}", owner.lower()).replace("{repository}", repository)
    if "{owner}" in url or "{repository}" in url:
        return None
    return public_address(url)


def named_wheel(matrix: Matrix, name: str, machine: Machine) -> WheelSpec:
    names = [spec.name for spec in matrix.wheels]
    if name not in names:
        raise Problem(f"the matrix has no wheel {name!r:.80}", fix=suggestion(name, names))
    if not can_build(matrix.wheel(name).system, machine):
        raise Problem(
            f"cannot build {name} on {machine.system}",
            fix="release on Linux, which builds every wheel; or name the others with --only",
        )
    return matrix.wheel(name)


def wheels_to_build(matrix: Matrix, only: Sequence[str], machine: Machine) -> list[WheelSpec]:
    """With no names, every wheel but the experimental ones that this machine cannot build."""
    due = (s.name for s in matrix.wheels if can_build(s.system, machine) or not s.experimental)
    names = dict.fromkeys(only or due)
    return [named_wheel(matrix, name, machine) for name in names if name != LOCAL]


def slimmed(spec: WheelSpec, machine: Machine, settings: Settings) -> WheelSpec:
    """The wheel under FLASH_ATTN_CUDA_ARCHS and the DISABLE flags, for a quick trial.

    TORCH_CUDA_ARCH_LIST does not count, as many images set it for everything.
    """
    if spec.system is None:
        return spec
    if settings.source("archs") == "FLASH_ATTN_CUDA_ARCHS":
        # As on Arm, `release` then means all the targets, which every system shares.
        targets = make_spec(replace(machine, arch="aarch64"), settings).targets
        spec = replace(spec, archs=targets or spec.archs)
    return replace(spec, disable=spec.disable | settings.disabled)
