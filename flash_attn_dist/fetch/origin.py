"""The release that this copy fetches from: its stamp's, or a mirror of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from flash_attn_dist import RELEASE
from flash_attn_dist.errors import Problem
from flash_attn_dist.fetch.address import Url, parse_address
from flash_attn_dist.fetch.download import NotFound, Refused, read_remote
from flash_attn_dist.formats.manifest import MAX_MANIFEST_BYTES, NAME, File, Manifest
from flash_attn_dist.formats.stamp import Stamp
from flash_attn_dist.settings import Settings

_POINT_AT_RELEASE = (
    "set FLASH_ATTN_WHEEL_URL to a site, or to the folder or URL that holds manifest.json"
)


class NoOrigin(Problem):
    """There is nowhere to look, which a build answers by compiling."""


@dataclass(frozen=True)
class Origin:
    address: Url | Path
    stamp: Stamp

    @classmethod
    def find(cls, root: Path, settings: Settings) -> tuple[Origin, Manifest]:
        """The place that holds the release's files, and their manifest."""
        stamp = Stamp.under(root)
        if not (text := settings.wheel_url or stamp.url):
            raise NoOrigin(
                "this copy carries no release URL, and FLASH_ATTN_WHEEL_URL is not set",
                fix=_POINT_AT_RELEASE,
            )
        origin, manifest = cls(_allowed(text, settings), stamp)._release()
        if manifest.files_url:
            origin = cls(_allowed(manifest.files_url, settings), stamp)
        return origin, manifest

    def _release(self) -> tuple[Origin, Manifest]:
        """With no manifest here, this may be a site. S3 refuses a file that it does not have."""
        try:
            return self, self._manifest()
        except (NotFound, Refused):
            here = self.address
            inner = (
                here / RELEASE
                if isinstance(here, Path)
                else replace(here, base=f"{here}/{RELEASE}")
            )
            with suppress(NotFound, Refused):
                return (origin := Origin(inner, self.stamp)), origin._manifest()
            raise

    def read(self, name: str, start: int = 0, size: int = 0) -> Iterator[bytes]:
        if isinstance(self.address, Url):
            return read_remote(self.address, name, start, size)
        return _read_local(self.address / name, start)

    def _manifest(self) -> Manifest:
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


def _allowed(text: str, settings: Settings) -> Url | Path:
    address = parse_address(text)
    if settings.offline and isinstance(address, Url):
        raise NoOrigin(
            f"FLASH_ATTENTION_OFFLINE_BUILD forbids looking at {address}",
            fix="unset it, or set FLASH_ATTN_WHEEL_URL to a folder that holds the release",
        )
    return address


def _read_local(path: Path, start: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(1 << 20), b"")
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}", fix=_POINT_AT_RELEASE) from None
