"""Compares the matrix with what PyTorch and PyPI publish."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import asdict, dataclass
from typing import Any

from packaging.version import Version

from flash_attn_dist import INTERFACE_VERSION
from flash_attn_dist.matrix.model import ROCM, Cell, Matrix, TorchBuild, natural_order


@dataclass(frozen=True)
class Comparison:
    lacking: list[TorchBuild]  # PyTorch publishes these, and the matrix has no cell for them
    unpublished: list[Cell]
    winning: list[Version]  # on PyPI, and above every version of ours

    @property
    def differs(self) -> bool:
        return bool(self.lacking or self.unpublished or self.winning)

    def to_dict(self) -> dict[str, Any]:
        return {
            "lacking": [asdict(build) for build in self.lacking],
            "unpublished": [asdict(cell.torch_build) for cell in self.unpublished],
            "winning": list(map(str, self.winning)),
        }

    def to_text(self) -> str:
        sections = {
            "PyTorch publishes these, and the matrix lacks them:": listed(self.lacking),
            "The matrix has these, and PyTorch does not publish them:": listed(self.unpublished),
            "An unpinned install would take these versions from PyPI:": [*map(str, self.winning)],
        }
        parts = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join(parts) or "The matrix agrees with PyTorch's index and with PyPI."


def listed(builds: Iterable[TorchBuild]) -> list[str]:
    """One line for all the Pythons of a build."""
    pythons = defaultdict(list)
    for build in builds:
        pythons[f"torch {build.torch}+{build.build} on {build.os}"].append(build.python)
    return [f"{name}: Python {', '.join(each)}" for name, each in pythons.items()]


def compare(matrix: Matrix, published: Set[TorchBuild], on_pypi: Set[Version]) -> Comparison:
    cells = {cell.torch_build for cell in matrix.cells}
    oldest = min((cell.torch for cell in cells), key=natural_order)
    newest_rocm = {
        build.torch: build.cuda
        for build in sorted(published, key=natural_order)
        if build.cuda.startswith(ROCM)
    }

    def is_wanted(build: TorchBuild) -> bool:
        """Of a torch release's ROCm builds, only the newest is."""
        return (
            build.os in matrix.runners
            and natural_order(build.torch) >= natural_order(oldest)
            and (not build.cuda.startswith(ROCM) or build.cuda == newest_rocm[build.torch])
            and not any(rule.deliberate and rule.matches(build) for rule in matrix.exclusions)
        )

    highest = max(map(Version, (INTERFACE_VERSION, *matrix.versions)))
    return Comparison(
        lacking=sorted(filter(is_wanted, published - cells), key=natural_order),
        unpublished=[cell for cell in matrix.cells if cell.torch_build not in published],
        winning=sorted(version for version in on_pypi if version > highest),
    )
