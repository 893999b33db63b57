"""A release's folder. Its manifest comes last, so a release is either whole or absent."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist import RELEASE, VERSION
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import digest_contents, wheel_sources
from flash_attn_dist.formats.manifest import NAME, File, Manifest, Wheel, read_manifest
from flash_attn_dist.matrix.model import Cell, Matrix
from flash_attn_dist.release.audit import insist_on_shared_gpu_code
from flash_attn_dist.release.builder import WheelBuilder, adapter_folders
from flash_attn_dist.release.relabel import make_copies
from flash_attn_dist.site.contents import read_contents
from flash_attn_dist.site.index import METADATA_SUFFIX, describe, release_indexes
from flash_attn_dist.site.pages import release_pages


@dataclass(frozen=True)
class ReleaseFolder:
    path: Path

    @property
    def staging(self) -> Path:
        """Where finished files wait until all are there. A failed run leaves them for the next."""
        return self.path / ".staging"

    def manifest(self) -> Manifest | None:
        return read_manifest(self.path)

    def prepare(self) -> None:
        """Only an unpublished build of this same release may be replaced."""
        earlier = self.manifest()
        if earlier and earlier.version != VERSION:
            raise Problem(
                f"{self.path} holds release {earlier.release}, which {RELEASE} would remove",
                fix="choose another folder; `flash-attn publish` puts releases side by side",
            )
        real = self.path.resolve()
        if earlier and real.name in read_contents(real.parent):
            raise Problem(
                f"{self.path} is published in a site, and a published release never changes",
                fix="choose another folder",
            )
        if (self.path / "index.html").exists() and not (earlier or self.staging.exists()):
            raise Problem(
                f"{self.path} has an index.html that is not a release's",
                fix="choose another folder",
            )
        self.staging.mkdir(parents=True, exist_ok=True)

    def finish(self, manifest: Manifest) -> None:
        """Moves in the staged files, in place of the build that was there."""
        links, metadata = describe(self.staging, manifest)
        texts = metadata | release_pages(manifest, links) | {NAME: manifest.to_json().encode()}
        for name, text in texts.items():
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).write_bytes(text)
        if earlier := self.manifest():
            (self.path / NAME).unlink()
            for file in earlier.files:
                (self.path / file.file).unlink(missing_ok=True)
                (self.path / f"{file.file}{METADATA_SUFFIX}").unlink(missing_ok=True)
            for index in release_indexes(earlier):
                for page in list((self.path / index).rglob("index.html")):
                    page.unlink()
        for name in (*links, *texts):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.path / name)
        shutil.rmtree(self.staging)


def release_inputs(matrix: Matrix, root: Path) -> str:
    """The fingerprint of what decides a release besides its wheels' sources."""
    files = (
        file
        for folder in adapter_folders(root)
        for file in (folder / "pyproject.toml", *folder.glob("*.py"), *folder.glob("f*/**/*.py"))
    )
    adapters = {file.relative_to(root).as_posix(): file.read_bytes() for file in files}
    return digest_contents(adapters | {"": matrix.summary().encode()})


def assemble(
    matrix: Matrix,
    wheels: Sequence[Wheel],
    builder: WheelBuilder,
    out: ReleaseFolder,
    failed: Collection[Cell] = (),
) -> Manifest:
    """Completes the staged wheels into a release: the sdist, the adapters and the copies.

    `failed` are experimental cells in which their wheel did not pass.
    """
    wheels = sorted(wheels, key=lambda wheel: wheel.content.file)
    insist_on_shared_gpu_code(wheels)
    hashes = {wheel.content.file: wheel.content.sha256 for wheel in wheels}
    sdist = File.of(builder.source.write_sdist(out.staging, hashes))
    adapters = builder.build_adapters()
    originals = [out.staging / name for name in (*hashes, *(file.file for file in adapters))]
    served = {wheel.name for wheel in wheels}
    manifest = Manifest(
        version=VERSION,
        sources=wheel_sources(builder.source.root),
        wheels=tuple(wheels),
        others=(sdist, *adapters),
        unserved=tuple(str(c) for c in matrix.cells if c.wheel not in served or c in failed),
        copies=tuple(make_copies(originals, matrix.versions, RELEASE)),
        inputs=release_inputs(matrix, builder.source.root),
    )
    out.finish(manifest)
    return manifest
