"""The release that this copy fetches from: its stamp's, or a mirror of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import Url, parse_address
from flash_attn_dist.fetch.download import read_remote
from flash_attn_dist.formats.manifest import MAX_MANIFEST_BYTES, NAME, File, Manifest
from flash_attn_dist.formats.stamp import Stamp
from flash_attn_dist.settings import Settings

_POINT_AT_RELEASE = "set FLASH_ATTN_WHEEL_URL to the URL or folder that holds manifest.json"


class NoOrigin(Problem):
    """There is nowhere to look, which a build answers by compiling."""


@dataclass(frozen=True)
class Origin:
    address: Url | Path
    stamp: Stamp

    @classmethod
    def find(cls, root: Path, settings: Settings) -> Origin:
        stamp = Stamp.under(root)
        if not (text := settings.wheel_url or stamp.url):
            raise NoOrigin(
                "this copy carries no release URL, and FLASH_ATTN_WHEEL_URL is not set",
                fix=_POINT_AT_RELEASE,
            )
        address = parse_address(text)
        if settings.offline and isinstance(address, Url):
            raise NoOrigin(
                f"FLASH_ATTENTION_OFFLINE_BUILD forbids looking at {address}",
                fix="unset it, or set FLASH_ATTN_WHEEL_URL to a folder that holds the release",
            )
        return cls(address, stamp)

    def read(self, name: str, start: int = 0, size: int = 0) -> Iterator[bytes]:
        if isinstance(self.address, Url):
            return read_remote(self.address, name, start, size)
        return _read_local(self.address / name, start)

    def manifest(self) -> Manifest:
        content = b""
        for chunk in self.read(NAME):
            content += chunk
            if len(content) > MAX_MANIFEST_BYTES:
                break
        try:
            return Manifest.from_json(content)
        except ValueError as why:
            raise Problem(f"refused {self.address}/{NAME}: {why}", fix=_POINT_AT_RELEASE) from None

    def vouch_for(self, wheel: File) -> None:
        """An sdist knows its wheels, so a mirror cannot change one along with the manifest."""
        known = self.stamp.sha256
        if known and known.get(wheel.file) != wheel.sha256:
            raise Problem(
                f"refused {wheel.file} from {self.address}",
                "Its SHA-256 is not the one that this sdist was released with.",
                fix="use a true mirror of this release, or the sdist that lies beside that wheel",
            )


def _read_local(path: Path, start: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(1 << 20), b"")
    except OSError as error:
        raise Problem(f"cannot read {path}: {error.strerror}", fix=_POINT_AT_RELEASE) from None
