"""`doctor --full`: every feature against float64, in child processes, and the table of results."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from pathlib import Path

from flash_attn_dist.doctor import features_child
from flash_attn_dist.errors import Problem
from flash_attn_dist.remedies import OTHER_FAMILY
from flash_attn_dist.support.process import attempt

_MOST_CHILDREN = 4  # each holds a context on the GPU; together they hide Triton's compiles
_CHILD_SECONDS = 3600  # only for a child whose own watchdog fails
_WATCHDOG_SAYS = "Timeout ("


@dataclass(frozen=True)
class Outcome:
    feature: str
    status: str  # ok, absent, wrong, failed, crashed, hung or "not run"
    families: str = ""
    error: float | None = None  # relative, of the result that is nearest to its limit
    limit: float | None = None
    note: str = ""


def check_features(seconds: int) -> list[Outcome]:
    """A check that takes longer than `seconds` counts as hung."""
    children = min(_MOST_CHILDREN, os.cpu_count() or 1)
    with ThreadPoolExecutor(children) as pool:
        shares = pool.map(lambda first: _run_share(first, children, seconds), range(children))
        return [outcome for row in zip_longest(*shares) for outcome in row if outcome]


def _run_share(first: int, step: int, seconds: int) -> list[Outcome]:
    """After an error or a crash, a new child goes on. After a hang, the GPU is left alone."""
    outcomes = _run_child(first, step, seconds)
    done = list(takewhile(lambda outcome: outcome.status != "not run", outcomes))
    if len(done) == len(outcomes) or done[-1].status == "hung":
        return outcomes
    return done + _run_share(first + len(done) * step, step, seconds)


def _run_child(first: int, step: int, seconds: int) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        report, numbers = Path(folder, "report.json"), map(str, (first, step, seconds))
        command = (sys.executable, features_child.__file__, str(report), *numbers, *sys.path)
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        _, output = attempt(*command, timeout=_CHILD_SECONDS, env=one_thread)
        rows = json.loads(report.read_text()) if report.exists() else None
    ending = {"note": output.strip().rpartition("\n")[2]}
    if _WATCHDOG_SAYS in output:
        ending = {"status": "hung", "note": f"no result in {seconds} s"}
    rows = rows or [{"feature": "starting the checks", "status": "crashed"}]
    return [Outcome(**(row | ending if row["status"] == "crashed" else row)) for row in rows]


def feature_problems(outcomes: Sequence[Outcome]) -> Iterator[Problem]:
    for status, what in {
        "wrong": "gave a wrong result",
        "failed": "raised an error",
        "crashed": "crashed Python",
        "hung": "hung",
    }.items():
        if features := [outcome.feature for outcome in outcomes if outcome.status == status]:
            slow = "if the machine is only slow, raise --timeout; otherwise " * (status == "hung")
            fix = slow + OTHER_FAMILY
            yield Problem(f"{len(features)} check(s) {what}", "; ".join(features), fix=fix)


def table(outcomes: Sequence[Outcome]) -> list[str]:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.1e}"

    rows = [
        ("feature", "result", "family", "error", "limit", ""),
        *(
            (o.feature, o.status, o.families, figure(o.error), figure(o.limit), o.note)
            for o in outcomes
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
