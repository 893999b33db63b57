"""Adds a release to a site, or withdraws one. A release's published files never change."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from packaging.version import Version

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats import manifest as manifest_format
from flash_attn_dist.formats.manifest import RELEASE_NUMBER, Manifest, read_manifest
from flash_attn_dist.site import contents as contents_format
from flash_attn_dist.site import index
from flash_attn_dist.site.contents import Published, contents_json, read_contents
from flash_attn_dist.site.pages import release_pages, site_page
from flash_attn_dist.site.transaction import Transaction, transaction


def release_in(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest is None or not re.fullmatch(RELEASE_NUMBER, manifest.release):
        raise Problem(
            f"{folder} holds no release",
            fix="name the folder that `flash-attn release --out` made, which has a manifest.json",
        )
    return manifest


def publish(folder: Path, site: Path, files_url: str | None = None) -> None:
    """With `files_url`, only the pages and the manifest go into the site."""
    manifest = replace(release_in(folder), files_url=files_url)
    release = manifest.release
    with transaction(site) as changes:
        manifests, contents = _open(site, changes)
        if release in manifests:
            _insist_unchanged(manifests[release], manifest, site)
            changes.add({contents_format.NAME: contents_json(contents)})
        else:
            if (site / release).exists():
                raise Problem(f"{site / release} is in the way", fix="move it out of the site")
            links, metadata = _describe(folder, manifest)
            manifests[release], contents[release] = manifest, _entry(manifest, links)
            # First, since an entry without its folder is dropped, but the reverse is not harmless.
            changes.add({contents_format.NAME: contents_json(contents)})
            pages = release_pages(manifest, links)
            if files_url:
                changes.add({**pages, manifest_format.NAME: manifest.to_json().encode()}, release)
            else:
                names = [*links, *pages, manifest_format.NAME]
                own = {name: folder / name for name in names if (folder / name).is_file()}
                changes.add({**metadata, **pages, **own}, release)
        _write_indexes(manifests, contents, changes)


def yank(release: str, site: Path, reason: str | None) -> None:
    """Installers then take it only for a lock file or its whole version. None undoes that."""
    with transaction(site) as changes:
        manifests, contents = _open(site, changes)
        if release not in contents:
            raise Problem(
                f"{site} has no release {release!r:.80}",
                fix=f"name one of: {', '.join(contents)}" if contents else "check --site",
            )
        contents[release] = replace(contents[release], yanked=reason)
        changes.add({contents_format.NAME: contents_json(contents)})
        _write_indexes(manifests, contents, changes)


def _open(site: Path, changes: Transaction) -> tuple[dict[str, Manifest], dict[str, Published]]:
    """The site's releases, with any whose folder was put there without `publish`."""
    if not (site / contents_format.NAME).exists():
        for name in (manifest_format.NAME, "index.html", "links.html", "simple"):
            if (site / name).exists():
                raise Problem(
                    f"{site} is not a site, and already has {name}",
                    fix="choose another folder for --site",
                )
    known = read_contents(site)
    manifests, contents = {}, {}
    for folder in sorted(file.parent for file in site.glob(f"*/{manifest_format.NAME}")):
        if not re.fullmatch(RELEASE_NUMBER, folder.name):
            continue
        manifest = manifests[folder.name] = release_in(folder)
        if manifest.release != folder.name:
            raise Problem(f"{folder} holds release {manifest.release}", fix="rename the folder")
        if folder.name not in known:
            links, metadata = _describe(folder, manifest)
            known[folder.name] = _entry(manifest, links)
            changes.add(
                {n: c for n, c in metadata.items() if not (folder / n).exists()}, folder.name
            )
        contents[folder.name] = known[folder.name]
    return manifests, contents


def _describe(folder: Path, manifest: Manifest) -> tuple[dict[str, index.Link], dict[str, bytes]]:
    if wrong := [file.file for file in manifest.files if not file.is_at(folder / file.file)]:
        raise Problem(
            f"{folder} lacks files that its manifest lists, or they have changed",
            *wrong[:5],
            fix="copy the release's folder again, or make it again",
        )
    return index.describe(folder, manifest)


def _entry(manifest: Manifest, links: dict[str, index.Link]) -> Published:
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Published(tuple(links[file] for file in index.site_index_files(manifest)), now)


def _insist_unchanged(published: Manifest, offered: Manifest, site: Path) -> None:
    what = f"{site} already has release {offered.release}"
    if published.files != offered.files:
        raise Problem(
            f"{what}, with other files",
            "Lock files hold their hashes, so a published release never changes.",
            fix="raise the release with `flash-attn bump`, and make it again",
        )
    if published.files_url != offered.files_url:
        raise Problem(
            f"{what}, whose files are in {published.files_url or 'the site itself'}",
            fix="give the same --files-url as before, or publish into a new site",
        )


def _write_indexes(
    manifests: dict[str, Manifest], contents: dict[str, Published], changes: Transaction
) -> None:
    newest_first = sorted(contents, key=Version, reverse=True)
    listings = [
        index.Listing(entry.links, manifests[r].files_url or r, entry.upload_time, entry.yanked)
        for r in newest_first
        for entry in [contents[r]]
    ]
    changes.add(index.index_pages("simple", listings, always=["flash-attn", "flash-attn-3"]))
    changes.add({"links.html": index.file_page("flash-attn", listings, up="")})
    changes.add(
        {"index.html": site_page([(manifests[r], contents[r].yanked) for r in newest_first])}
    )
