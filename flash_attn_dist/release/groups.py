"""Shares the cells among the jobs that check them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flash_attn_dist.release.matrix import Cell

MAX_JOBS = 256  # in one GitHub Actions matrix


def group_cells(cells: Sequence[Cell], limit: int = MAX_JOBS) -> dict[str, list[Cell]]:
    """The finest groups that fit the limit, by name. A group has one wheel and one system.

    At best a job gets one torch build, whose Pythons share the download of NVIDIA's libraries.
    """
    for detail in (4, 3, 2):
        groups = defaultdict(list)
        for cell in cells:
            words = (cell.wheel, cell.os, f"torch{cell.torch}", cell.build)[:detail]
            groups["_".join(words)].append(cell)
        if len(groups) <= limit:
            break
    return dict(groups)
