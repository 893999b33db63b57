"""Spares a source build its compile, where a release has a wheel of the same sources."""

from __future__ import annotations

from pathlib import Path

from flash_attn_dist.fetch.cache import cached_wheel
from flash_attn_dist.fetch.choice import Build, Need, choose
from flash_attn_dist.fetch.origin import NoOrigin, Origin
from flash_attn_dist.fetch.sources import wheel_sources
from flash_attn_dist.fingerprint import source_fingerprint
from flash_attn_dist.machine import Machine
from flash_attn_dist.settings import Settings
from flash_attn_dist.terminal import say


def prebuilt_wheel(
    root: Path,
    machine: Machine,
    settings: Settings,
    targets: tuple[int, ...],
    disabled: frozenset[str],
) -> Path | None:
    """A verified wheel in the cache, or None after saying why there is none.

    A host that cannot be reached, or sends wrong bytes, is a Problem: a compile that nobody
    expected would hide it.
    """
    try:
        origin = Origin.find(root, settings)
    except NoOrigin as nowhere:
        say(f"no prebuilt wheel: {nowhere.what}")
        return None
    build = Build(settings.wheel_version, wheel_sources(root), targets, disabled)
    # A list of targets may describe other machines than this one.
    gpus = () if targets else machine.gpus
    choice = choose(origin.manifest(), Need(source_fingerprint(root), gpus, machine.driver, build))
    for line in choice.explanation():
        say(line)
    if choice.wheel is None:
        say(f"no prebuilt wheel: none at {origin.address} serves this build")
        return None
    say(f"using the prebuilt {choice.wheel.content.file} from {origin.address}")
    return cached_wheel(origin, choice.wheel, settings.cache_dir)
