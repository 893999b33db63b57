"""What a release is made from: its files, and the commit that holds them."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from flash_attn_dist.formats import stamp
from flash_attn_dist.formats.manifest import Provenance
from flash_attn_dist.support.process import output_of


def shipped_files(root: Path) -> dict[str, Path]:
    """The sources in the sdist, by name. They are the same for a checkout and for its sdist."""
    found: list[Path] = []
    excluded = [stamp.PATH]
    for line in (root / "MANIFEST.in").read_text("utf-8").splitlines():
        match line.split():
            case ["include", *patterns]:
                found += (file for pattern in patterns for file in root.glob(pattern))
            case ["graft", folder]:
                found += (root / folder).rglob("*")
            case ["prune", pattern]:
                pruned = set(root.glob(pattern))
                found = [file for file in found if pruned.isdisjoint(file.parents)]
            case ["global-exclude", *patterns]:
                excluded += patterns
    shipped = (file for file in found if file.is_file() and not any(map(file.match, excluded)))
    return {file.relative_to(root).as_posix(): file for file in shipped}


def provenance_of(checkout: Path, shipped: Collection[str], repository: str | None) -> Provenance:
    """An unpacked sdist has no commit, even if it lies inside some repository."""

    def git(*arguments: str) -> str:
        return output_of("git", "-C", checkout, *arguments)

    commit = git("rev-parse", "--verify", "--quiet", "HEAD").strip()
    tracked = set(git("ls-files", "-z").split("\0"))
    if not commit or "pyproject.toml" not in tracked:
        return Provenance(repository=repository)
    edited = git("status", "--porcelain", "--untracked-files=no", ".")
    return Provenance(commit, not edited and tracked.issuperset(shipped), repository)
