"""A site that is open for a change: what it holds, and the pages that follow from that."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats import checksums
from flash_attn_dist.formats.manifest import NAME as MANIFEST
from flash_attn_dist.formats.manifest import RELEASE_NUMBER, Manifest
from flash_attn_dist.site import contents, index, layout, pages
from flash_attn_dist.site.contents import Link, Published, read_contents
from flash_attn_dist.site.listing import Release, lasting_indexes
from flash_attn_dist.site.offer import Offer, yank_in
from flash_attn_dist.site.transaction import Transaction, transaction
from flash_attn_dist.support.terminal import say

ALL_LINKS, ALL_FILES = "links.html", "files.html"
_RESTORE = "publish that release's own folder again, which restores it; or remove it with `prune`"


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def disagreement(entry: Published, manifest: Manifest, content: bytes) -> str | None:
    """Why this is not the manifest that was published, if it is not."""
    files = {(file.file, file.sha256) for file in manifest.files}
    if not files.issuperset((link.file, link.sha256) for link in entry.links):
        return "it lists other files than were published"
    if entry.manifest_sha256 not in (None, layout.manifest_hash(content)):
        return "it has changed since it was published"
    return None


class Site:
    def __init__(self, path: Path, changes: Transaction) -> None:
        self.path, self.changes = path, changes
        self.contents = read_contents(path)
        self._is_format_1 = bool(self.contents.releases and not self.contents.indexes)
        self.manifests: dict[str, Manifest] = {}  # of the releases that are whole enough to list
        self.damaged: dict[str, str] = {}  # with the reason
        for number, entry in self.contents.releases.items():
            if not entry.removed and (path / number).exists():
                self._load(number, entry)

    def _load(self, number: str, entry: Published) -> None:
        file = self.path / number / MANIFEST
        try:
            content = file.read_bytes()
            manifest = Manifest.from_json(content)
            if reason := disagreement(entry, manifest, content):
                raise ValueError(reason)
        except (FileNotFoundError, ValueError) as error:
            reason = "it is missing" if isinstance(error, OSError) else str(error)
            self.damaged[number] = f"{file}: {reason}"
            return
        self.manifests[number] = manifest
        if entry.manifest_sha256 is None:
            self._complete(number, content)
        if yank_in(file.parent) != entry.yanked:  # as when the folder was absent during a yank
            self.write_release_pages(number)

    def _complete(self, number: str, content: bytes) -> None:
        """Brings an entry of format 1 up to date. It changes no file that is there."""
        links = self._links_on_pages(number) or Offer.at(self.path / number).links
        digest = layout.manifest_hash(content)
        self.update(number, links=tuple(links.values()), manifest_sha256=digest)
        sums = checksums.render(layout.hashes_of(links, content))
        self.changes.add_missing({checksums.NAME: sums}, number)
        self.write_release_pages(number, overwrite=False)

    def _links_on_pages(self, number: str) -> dict[str, Link]:
        """The files may lie elsewhere, so this reads their indexes. Empty if those fall short."""
        folder, manifest = self.path / number, self.manifests[number]
        found: dict[str, Link] = {}
        for name in layout.release_indexes(manifest):
            for page in (folder / name).glob("*/index.html"):
                found |= {r.link.file: r.link for r in index.rows_in(page.name, page.read_bytes())}
        links = {}
        for file in manifest.files:
            link = found.get(file.file)
            if not link or (file.file.endswith(".whl") and not link.metadata_sha256):
                return {}
            links[file.file] = replace(link, sha256=file.sha256)
        return links

    def unlisted_folders(self) -> list[Path]:
        """Those of releases that were put here without `publish`."""
        folders = (file.parent for file in self.path.glob(f"*/{MANIFEST}"))
        numbered = (folder for folder in folders if re.fullmatch(RELEASE_NUMBER, folder.name))
        unlisted = (folder for folder in numbered if folder.name not in self.contents.releases)
        return sorted(unlisted, key=lambda folder: contents.release_order(folder.name))

    def release(self, number: str) -> Release:
        return Release(self.manifests[number], self.contents.releases[number])

    def releases(self) -> list[Release]:
        """Those that the indexes list, newest first."""
        return [self.release(n) for n in self.contents.newest_first() if n in self.manifests]

    def entry(self, number: str) -> Published:
        known = [n for n in self.contents.newest_first() if not self.contents.releases[n].removed]
        if number not in known:
            raise Problem(
                f"{self.path} has no release {number!r:.80}",
                fix=f"name one of: {', '.join(known)}" if known else "check --site",
            )
        return self.contents.releases[number]

    def update(self, number: str, **values: Any) -> None:
        self.contents.releases[number] = replace(self.contents.releases[number], **values)

    def write_release_pages(self, number: str, overwrite: bool = True) -> None:
        signed = self.changes.has(number, checksums.SIGNATURE)
        made = pages.published_release_pages(self.release(number), signed)
        (self.changes.add if overwrite else self.changes.add_missing)(made, number)

    def write(self) -> None:
        """Stages site.json and every page of the site's own."""
        if self.damaged:
            raise Problem(f"{self.path} is damaged", *self.damaged.values(), fix=_RESTORE)
        releases = self.releases()
        indexes = lasting_indexes(releases, self.contents.indexes)
        self._insist_on_room(sorted(set(indexes) - {layout.MAIN, *self.contents.indexes}))
        self.contents.indexes = {name: list(projects) for name, projects in indexes.items()}
        # An entry without its folder does no harm, but the reverse would.
        self.changes.add_first(contents.NAME, self.contents.to_json())
        made: dict[str, bytes] = {}
        for name, projects in indexes.items():
            made |= index.index_pages(name, projects)
        rows = (row for rows in indexes[layout.MAIN].values() for row in rows)
        made[ALL_LINKS] = index.file_page("flash-attn", rows, up="")
        names = [contents.NAME, *made, *self._files_of(releases)]
        made[ALL_FILES] = index.plain_page("Every file", {name: name for name in names})
        self.changes.add(made | {"index.html": pages.site_page(releases, self.contents)})
        self._warn_of_lost_files()

    def _insist_on_room(self, new_indexes: list[str]) -> None:
        for name in (*new_indexes, *([ALL_FILES] if self._is_format_1 else [])):
            if (self.path / name).exists():
                raise Problem(f"{self.path / name} is in the way", fix="move it out of the site")

    def _files_of(self, releases: list[Release]) -> Iterator[str]:
        """A release's page links to its other files, except in releases before 0.3.0."""
        for release in releases:
            signed = self.changes.has(release.number, checksums.SIGNATURE)
            if release.manifest.provenance:
                names = ["index.html", *([checksums.SIGNATURE] if signed else [])]
            else:
                names = layout.names_in_folder(release.manifest, signed)
            yield from (f"{release.number}/{name}" for name in names)

    def _warn_of_lost_files(self) -> None:
        """By names and sizes alone. `verify` reads every byte."""
        for number, entry in self.contents.releases.items():
            manifest = self.manifests.get(number)
            if not (manifest or entry.removed):
                say(f"warning: the folder of release {number} is absent, so no index lists it")
            elif manifest and not manifest.files_url:
                sizes = self.changes.sizes_in(number)
                if lost := [f.file for f in manifest.files if sizes.get(f.file) != f.size]:
                    say(f"warning: {number}/{lost[0]} is lost or damaged; {_RESTORE}")


@contextmanager
def open_site(path: Path, create: bool = False) -> Iterator[Site]:
    """Changes take effect together at the end of the block, unless it raises."""
    if not (create or (path / contents.NAME).exists()):
        raise Problem(
            f"{path} is not a site: it has no {contents.NAME}",
            fix="check --site, or publish a release there first",
        )
    with transaction(path) as changes:
        if not (path / contents.NAME).exists():
            for name in (MANIFEST, "index.html", ALL_LINKS, ALL_FILES, layout.MAIN):
                if (path / name).exists():
                    raise Problem(
                        f"{path} is not a site, and already has {name}",
                        fix=f"choose another folder for --site, or restore its {contents.NAME}",
                    )
        yield Site(path, changes)
