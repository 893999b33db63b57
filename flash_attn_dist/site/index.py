"""Package indexes as static pages (PEP 503), with metadata files (PEP 658) and yanks (PEP 592)."""

from __future__ import annotations

import email
import hashlib
import html
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from flash_attn_dist.formats.manifest import File, Manifest
from flash_attn_dist.formats.systems import system_of
from flash_attn_dist.formats.wheel import read_metadata

METADATA_SUFFIX = ".metadata"
# This adapter has its own index, so that whoever requires the real flash-attn-4 still gets that.
OPT_IN = "flash-attn-4"
_LISTING = """<!DOCTYPE html>
<html>
<head><meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">
<title>{title}</title></head>
<body>
{anchors}</body>
</html>
"""


@dataclass(frozen=True)
class Link:
    """What an index says of one file."""

    file: str
    sha256: str
    requires_python: str | None
    metadata_sha256: str | None  # an sdist has no metadata file


@dataclass(frozen=True)
class Listing:
    """Files of one release, as an index lists them."""

    links: tuple[Link, ...]
    base: str  # their folder: a URL, or a path from the index's parent folder
    upload_time: str | None = None
    yanked: str | None = None  # the reason


def project_of(file: str) -> str:
    return canonicalize_name(file.partition("-")[0])


def describe(folder: Path, manifest: Manifest) -> tuple[dict[str, Link], dict[str, bytes]]:
    """The link to each of a release's files, and the metadata files that the links promise."""
    names = [file.file for file in manifest.files if file.file.endswith(".whl")]
    metadata = {name: read_metadata(folder / name) for name in names}
    pythons = {name: email.message_from_bytes(metadata[name])["Requires-Python"] for name in names}

    def link(file: File) -> Link:
        if file.file not in metadata:  # the audit holds the wheels to the sdist's Requires-Python
            return Link(file.file, file.sha256, pythons[names[0]], None)
        digest = hashlib.sha256(metadata[file.file]).hexdigest()
        return Link(file.file, file.sha256, pythons[file.file], digest)

    links = {file.file: link(file) for file in manifest.files}
    return links, {name + METADATA_SUFFIX: content for name, content in metadata.items()}


def _with_copies(manifest: Manifest, files: Iterable[File]) -> list[str]:
    names = [file.file for file in files]
    return [*names, *(copy.content.file for copy in manifest.copies if copy.original in names)]


def _in_every_index(manifest: Manifest) -> list[File]:
    """flash-attn-3, and the sdist, which serves the platforms that no wheel covers."""
    return [file for file in manifest.others if project_of(file.file) != OPT_IN]


def release_indexes(manifest: Manifest) -> dict[str, list[str]]:
    """The files of each index in a release's folder."""
    indexes = {}
    for index in sorted({wheel.index for wheel in manifest.wheels}):
        wheels = (wheel.content for wheel in manifest.wheels if wheel.index == index)
        indexes[index] = _with_copies(manifest, [*wheels, *_in_every_index(manifest)])
    if opt_in := [file for file in manifest.others if project_of(file.file) == OPT_IN]:
        indexes[OPT_IN] = _with_copies(manifest, opt_in)
    return indexes


def site_index_files(manifest: Manifest) -> list[str]:
    """A release's part of simple/: for each system, the NVIDIA wheel that most machines can run.

    The pure wheel matches every platform, so it would hide an older wheel that has kernels.
    """
    ranked = defaultdict(list)
    for wheel in manifest.wheels:
        if wheel.record and (system := system_of(wheel.content.file)):
            for_one_machine = system.tag.startswith("linux_")
            rank = (for_one_machine, wheel.record.code.cuda[0], len(wheel.record.disabled))
            ranked[system.name].append((rank, wheel.content))
    widest = [min(wheels, key=lambda pair: pair[0])[1] for wheels in ranked.values()]
    return _with_copies(manifest, [*widest, *_in_every_index(manifest)]) if widest else []


def _anchor(text: str, attributes: Mapping[str, str | None]) -> str:
    given = (f' {name}="{html.escape(value)}"' for name, value in attributes.items() if value)
    return f"<a{''.join(given)}>{html.escape(text)}</a><br>\n"


def file_page(title: str, listings: Iterable[Listing], up: str, project: str = "") -> bytes:
    """Lists one project's files, or all. `up` leads from the page to the listings' parent."""

    def anchor(listing: Listing, link: Link) -> str:
        base = listing.base if "://" in listing.base else up + listing.base
        metadata = link.metadata_sha256 and f"sha256={link.metadata_sha256}"
        attributes = {
            # quote() also escapes the "+", which S3 would read as a space.
            "href": f"{base.rstrip('/')}/{quote(link.file)}#sha256={link.sha256}",
            "data-requires-python": link.requires_python,
            "data-core-metadata": metadata,
            "data-dist-info-metadata": metadata,  # its name before PEP 714
            "data-upload-time": listing.upload_time,  # as uv and PyTorch's index have it
            "data-yanked": listing.yanked,
        }
        return _anchor(link.file, attributes)

    anchors = (
        anchor(listing, link)
        for listing in listings
        for link in listing.links
        if project in ("", project_of(link.file))
    )
    return _LISTING.format(title=title, anchors="".join(anchors)).encode()


def index_pages(
    index: str, listings: list[Listing], always: Iterable[str] = ()
) -> dict[str, bytes]:
    """The pages of the index in the folder `index`, by path. `always` have one even if empty."""
    found = (project_of(link.file) for listing in listings for link in listing.links)
    projects = sorted({*always, *found})
    pages = {
        f"{index}/{name}/index.html": file_page(name, listings, "../../", name) for name in projects
    }
    anchors = "".join(_anchor(name, {"href": f"{name}/"}) for name in projects)
    return pages | {f"{index}/index.html": _LISTING.format(title=index, anchors=anchors).encode()}
