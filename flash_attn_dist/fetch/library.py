"""Gives an installed package the library that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist import remedies
from flash_attn_dist.fetch.archive import library_in, read_wheel
from flash_attn_dist.fetch.cache import cached_wheel, provide
from flash_attn_dist.fetch.choice import Choice, Need, choose
from flash_attn_dist.fetch.origin import Origin
from flash_attn_dist.fingerprint import PACKAGE, package_fingerprint
from flash_attn_dist.library import NoLibrary, fetched_libraries, library_name
from flash_attn_dist.machine import Driver, Gpu
from flash_attn_dist.settings import Settings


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
    origin = Origin.find(PACKAGE.parent, settings)
    need = Need(package_fingerprint(), gpus, driver)
    choice = choose(origin.manifest(), need)
    if choice.wheel is None:
        raise NoWheel(origin, choice)
    wheel = cached_wheel(origin, choice.wheel, settings.cache_dir)
    content = library_in(read_wheel(wheel))
    library = provide(
        fetched_libraries(settings, need.fingerprint) / wheel.stem / library_name(),
        is_sound=lambda path: path.is_file() and path.read_bytes() == content,
        write=lambda partial: partial.write_bytes(content),
    )
    return Fetched(choice, library)
