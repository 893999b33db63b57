"""The fetcher's two uses: a library for an installed package, and a wheel in place of a build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist import remedies
from flash_attn_dist.device_code import can_have
from flash_attn_dist.errors import NoLibrary
from flash_attn_dist.fetch.cache import cached_wheel, provide
from flash_attn_dist.fetch.choice import Build, Choice, Need, choose
from flash_attn_dist.fetch.download import NotFound
from flash_attn_dist.fetch.origin import NoOrigin, Origin
from flash_attn_dist.fingerprint import (
    PACKAGE,
    has_sources,
    package_fingerprint,
    wheel_sources,
)
from flash_attn_dist.formats.wheel import library_in, read_wheel
from flash_attn_dist.machine import Driver, Gpu, Machine
from flash_attn_dist.record import library_name
from flash_attn_dist.settings import Settings
from flash_attn_dist.support.terminal import say


class NoWheel(NoLibrary):
    def __init__(self, origin: Origin, choice: Choice) -> None:
        super().__init__(
            f"no wheel at {origin.address} serves this machine",
            *choice.explanation(),
            fix=remedies.rebuild(),
        )
        self.choice = choice


@dataclass(frozen=True)
class Fetched:
    choice: Choice
    library: Path


def fetch_library(gpus: Sequence[Gpu], driver: Driver | None, settings: Settings) -> Fetched:
    """Puts the matching wheel's library where the loader looks."""
    origin, manifest = Origin.find(PACKAGE.parent, settings)
    if origin.yanked and not settings.allow_yanked:
        raise NoLibrary(
            f"release {manifest.release} was withdrawn: {origin.yanked}",
            fix="run `flash-attn doctor --online SITE`, which names a release to install; "
            "or set FLASH_ATTN_ALLOW_YANKED=1 to fetch from this one",
        )
    need = Need(package_fingerprint(), gpus, driver)
    choice = choose(manifest, need)
    if choice.wheel is None:
        raise NoWheel(origin, choice)
    wheel = cached_wheel(origin, choice.wheel, settings.cache_dir)
    content = library_in(read_wheel(wheel))
    library = provide(
        settings.fetched_libraries(need.fingerprint) / wheel.stem / library_name(),
        is_sound=lambda path: path.is_file() and path.read_bytes() == content,
        write=lambda partial: partial.write_bytes(content),
    )
    return Fetched(choice, library)


def choose_prebuilt(
    root: Path,
    machine: Machine,
    settings: Settings,
    targets: tuple[int, ...],
    disabled: frozenset[str],
    editable: bool = False,
) -> tuple[Origin, Choice]:
    """Which wheel could stand in for a build of these listed targets. Reads only the manifest."""
    origin, manifest = Origin.find(root, settings)
    # Like a whole version in a lock file, a release's own sdist asks for exactly that release.
    if origin.yanked and not (settings.allow_yanked or origin.stamp.sha256):
        raise NoOrigin(
            f"release {manifest.release} was withdrawn: {origin.yanked} "
            "(FLASH_ATTN_ALLOW_YANKED=1 takes its wheel all the same)"
        )
    # Images list Jetson boards among their targets on every platform.
    targets = tuple(sm for sm in targets if can_have(machine.arch, sm))
    # `flash-attn plan` also asks from an installed wheel, which has only its library's fingerprint.
    sources = wheel_sources(root) if has_sources(root) and not editable else None
    build = Build(None if editable else settings.wheel_version, sources, targets, disabled)
    # A list of targets may describe other machines than this one.
    gpus = () if targets else machine.gpus
    return origin, choose(manifest, Need(package_fingerprint(root), gpus, machine.driver, build))


def prebuilt_wheel(
    root: Path,
    machine: Machine,
    settings: Settings,
    targets: tuple[int, ...],
    disabled: frozenset[str],
    editable: bool = False,
) -> Path | None:
    """A verified wheel in the cache, or None after saying why there is none.

    A host that cannot be reached, or sends wrong bytes, is a Problem: a compile that nobody
    expected would hide it.
    """
    try:
        origin, choice = choose_prebuilt(root, machine, settings, targets, disabled, editable)
    except (NoOrigin, NotFound) as nowhere:
        # A developer's checkout is often ahead of the site.
        if isinstance(nowhere, NotFound) and not editable:
            raise
        say(f"no prebuilt wheel: {nowhere.what}")
        return None
    for line in choice.explanation():
        say(line)
    if choice.wheel is None:
        say(f"no prebuilt wheel: none at {origin.address} serves this build")
        return None
    say(f"using the prebuilt {choice.wheel.content.file} from {origin.address}")
    if origin.yanked:
        say(f"warning: this release was withdrawn: {origin.yanked}")
    if flags := ", ".join(settings.compiler_flags):
        say(f"{flags} can change only a compiled wheel; FLASH_ATTENTION_FORCE_BUILD=1 compiles")
    return cached_wheel(origin, choice.wheel, settings.cache_dir)
