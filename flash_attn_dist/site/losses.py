"""What the users of one release would lose by upgrading to another."""

from __future__ import annotations

from collections.abc import Iterator

from flash_attn_dist.device_code import THOR, sm_of
from flash_attn_dist.formats.manifest import Manifest, Wheel
from flash_attn_dist.formats.systems import oldest_glibc, platform_tag, system_of
from flash_attn_dist.record import BuildRecord
from flash_attn_dist.settings import DISABLE_PREFIX
from flash_attn_dist.site.index import project_of, version_of


def losses(old: Manifest, new: Manifest, experimental: bool = True) -> list[str]:
    """Without `experimental`, the old release's experimental wheels do not count."""
    wheels = (wheel for wheel in old.wheels if experimental or not wheel.experimental)
    found = [loss for wheel in wheels for loss in _of_wheel(wheel, new)]
    if projects := _projects(old) - _projects(new):
        found.append(f"the packages {', '.join(sorted(projects))}")
    if versions := _versions(old) - _versions(new):
        found.append(f"pins of the versions {', '.join(sorted(versions))}")
    return list(dict.fromkeys(found))


def served_by(wheel: Wheel) -> str:
    """Like "Linux x86-64" or "AMD GPUs"."""
    system = system_of(wheel.content.file)
    return system.title if system else "AMD GPUs"


def _projects(manifest: Manifest) -> set[str]:
    return {project_of(file.file) for file in manifest.files}


def _versions(manifest: Manifest) -> set[str]:
    ours = (file.file for file in manifest.files if project_of(file.file) == "flash-attn")
    return {version_of(file).partition("+")[0] for file in ours}


def _of_wheel(old: Wheel, new: Manifest) -> Iterator[str]:
    system = served_by(old)
    same_system = [wheel for wheel in new.wheels if served_by(wheel) == system]
    successors = [wheel for wheel in same_system if wheel.index == old.index]
    if not same_system:
        yield f"{system}: the {old.index} wheel, and there is no other"
        return
    if not successors:
        least = min(wheel.min_driver or 0 for wheel in same_system)
        drivers = f", and so drivers {old.min_driver} to {least - 1}"
        yield f"{system}: the {old.index} wheel{drivers if least > (old.min_driver or 0) else ''}"
        return
    fewest = min((list(_differences(old, wheel)) for wheel in successors), key=len)
    yield from (f"{system}, {old.index}: {loss}" for loss in fewest)


def _differences(old: Wheel, new: Wheel) -> Iterator[str]:
    was, now = platform_tag(old.content.file), platform_tag(new.content.file)
    if oldest_glibc(now) > oldest_glibc(was):
        yield f"systems that {was} serves and {now} may not"
    if old.record and new.record:
        yield from _in_library(old.record, new.record)


def _in_library(old: BuildRecord, new: BuildRecord) -> Iterator[str]:
    def is_kept(target: str) -> bool:
        if target.endswith("a"):  # these kernels have no substitute
            return target in new.cubins
        # Thor's drivers are CUDA 13's, so each of them compiles the PTX of CUDA 12.
        by_ptx = sm_of(target) in THOR and new.ptx is not None and new.code.cuda[0] == 12
        return by_ptx or new.code.has_cubin_for(sm_of(target))

    if targets := [f"sm_{target}" for target in old.cubins if not is_kept(target)]:
        yield f"the targets {', '.join(targets)}"
    if old.ptx and not new.ptx:
        yield "the PTX that later GPUs run"
    if flags := [flag for flag in new.disabled if flag not in old.disabled]:
        yield f"the features {', '.join(flags)} ({DISABLE_PREFIX}<NAME>)"
