"""A release's folder. Its manifest comes last, so a release is either whole or absent."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.manifest import NAME, Manifest
from flash_attn_dist.release.index import pages


@dataclass(frozen=True)
class ReleaseFolder:
    path: Path

    @property
    def staging(self) -> Path:
        """Where finished files wait until all are there. A failed run leaves them for the next."""
        return self.path / ".staging"

    def manifest(self) -> Manifest | None:
        file = self.path / NAME
        try:
            return Manifest.from_json(file.read_bytes()) if file.exists() else None
        except ValueError as why:
            raise Problem(
                f"{file} is not a release's: {why}", fix="choose another folder"
            ) from None

    def prepare(self) -> None:
        is_ours = self.manifest() or self.staging.exists()
        if (self.path / "index.html").exists() and not is_ours:
            raise Problem(
                f"{self.path} has an index.html that is not a release's",
                fix="choose another folder",
            )
        self.staging.mkdir(parents=True, exist_ok=True)

    def publish(self, manifest: Manifest) -> None:
        """Moves in the staged files, in place of the release that was there."""
        texts = pages(manifest) | {NAME: manifest.to_json()}
        for name, text in texts.items():
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).write_bytes(text.encode())
        names = [*(file.file for file in manifest.files), *texts]
        if earlier := self.manifest():
            outdated = {*(file.file for file in earlier.files), *pages(earlier)} - set(names)
            for name in (NAME, *outdated):
                (self.path / name).unlink(missing_ok=True)
        for name in names:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.path / name)
        shutil.rmtree(self.staging)
