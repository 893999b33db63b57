"""Changes a site's files all together, or not at all."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

_STAGING = ".publishing"


class Transaction:
    """Files wait in a staging folder. At the end they are renamed into place, in the order given.

    If that fails or is interrupted, the renames are undone. If the process is killed among them,
    every file is whole, and no page links to a file that is not there yet.
    """

    def __init__(self, site: Path) -> None:
        self._site = site
        self._new, self._old = site / _STAGING / "new", site / _STAGING / "old"
        self._order: dict[str, None] = {}  # the entries of the site's top folder

    def add(self, files: Mapping[str, bytes | Path], folder: str = "") -> None:
        for name, content in files.items():
            path = Path(folder, name)
            self._order[path.parts[0]] = None
            (self._new / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copyfile(content, self._new / path)
            else:
                (self._new / path).write_bytes(content)

    def commit(self) -> None:
        with ExitStack() as undo:
            for name in self._order:
                self._move(Path(name), undo)
            undo.pop_all()

    def _move(self, path: Path, undo: ExitStack) -> None:
        new, old, target = self._new / path, self._old / path, self._site / path
        if not target.exists():
            undo.callback(lambda: target.exists() and target.replace(new))
            new.replace(target)
        elif new.is_dir():
            for name in sorted(child.name for child in new.iterdir()):
                self._move(path / name, undo)
        elif new.read_bytes() != target.read_bytes():
            old.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target, old)
            undo.callback(old.replace, target)
            new.replace(target)


@contextmanager
def transaction(site: Path) -> Iterator[Transaction]:
    """One at a time for each site. The lock lies outside, as the site's folder is served whole."""
    key = hashlib.sha256(os.fsencode(site.resolve())).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"flash-attn-site-{key}.lock"), mode=0o666):
        shutil.rmtree(site / _STAGING, ignore_errors=True)  # what a killed run left
        changes = Transaction(site)
        try:
            yield changes
            changes.commit()
        finally:
            shutil.rmtree(site / _STAGING, ignore_errors=True)
