"""Writes the edit that makes the matrix file agree with what is published, as a patch."""

from __future__ import annotations

import difflib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from flash_attn_dist.matrix.comparison import Comparison
from flash_attn_dist.matrix.model import AXES, Exclusion, Matrix, TorchBuild, natural_order

_UNPUBLISHED = "PyTorch does not publish this."
_UNSERVED = "No wheel serves this yet."


def proposed_patch(file: Path, matrix: Matrix, found: Comparison) -> str:
    """Empty if nothing is to change. Comments inside a rewritten section are not kept."""
    old = new = file.read_bytes().decode(errors="replace")
    if found.lacking or found.unpublished:
        for key, lines in _cell_sections(matrix, found).items():
            new = _with_section(new, key, lines)
    if found.winning:
        new = _with_versions(new, matrix, found.winning[-1])
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    name = file.as_posix()
    return "".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}"))


def _section(text: str, key: str) -> re.Match[str] | None:
    """A top-level key, up to its last indented line."""
    return re.search(rf"(?m)^{key} *:.*\n?(?:(?:(?:#.*|\r)?\n)*[ -].*\n?)*", text)


def _with_section(text: str, key: str, lines: list[str]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    section = "".join(line + newline for line in lines)
    if old := _section(text, key):
        return text[: old.start()] + section + text[old.end() :]
    return text + newline + section


def _with_versions(text: str, matrix: Matrix, newest: Version) -> str:
    """Adds PyPI's newest, which `pip freeze` will write, and one above its post-releases."""
    added = [str(newest), f"{newest.base_version}.post{max(99, (newest.post or 0) + 1)}"]
    old = _section(text, "versions")
    if old and (bullet := re.search(r"(?m)^ *- ", old[0])):
        lines = [*old[0].splitlines(), *(bullet[0] + version for version in added)]
    else:
        lines = [f"versions: {_list([*matrix.versions, *added])}"]
    return _with_section(text, "versions", lines)


def _cell_sections(matrix: Matrix, found: Comparison) -> dict[str, list[str]]:
    known = {cell.torch_build for cell in matrix.cells}
    unserved = {b for b in found.lacking if not any(w.covers(b.cuda, b.os) for w in matrix.wheels)}
    wanted = {*known, *found.lacking} - unserved - {cell.torch_build for cell in found.unpublished}
    # A deliberate exclusion keeps the builds that it names in the lists.
    deliberate = [rule for rule in matrix.exclusions if rule.deliberate]
    named = {b for b in matrix.excluded if any(rule.matches(b) for rule in deliberate)}
    named = {b for b in named if any((b.torch, b.python) == (w.torch, w.python) for w in wanted)}
    stable = {cell.torch for cell in matrix.cells if not cell.experimental}

    torch_lines, product = ["torch:"], set[TorchBuild]()
    for torch in _values(wanted, "torch"):
        builds = [build for build in wanted | named if build.torch == torch]
        cudas, pythons = _values(builds, "cuda"), _values(builds, "python")
        torch_lines += [f"  {torch}:", f"    cuda: {_list(cudas)}", f"    python: {_list(pythons)}"]
        torch_lines += [] if torch in stable else ["    experimental: true"]
        combinations = itertools.product([torch], cudas, pythons, matrix.runners)
        product.update(itertools.starmap(TorchBuild, combinations))

    rules = list(_still_true(matrix.exclusions, product, wanted))
    for builds_left, reason in ((unserved, _UNSERVED), (product - wanted, _UNPUBLISHED)):
        for build in sorted(builds_left & product, key=natural_order):
            if not any(rule.matches(build) for rule in rules):
                rules.append(_widest_exclusion(build, wanted, reason))
    return {"torch": torch_lines, "exclude": ["exclude:", *_exclusion_lines(rules)]}


def _values(builds: Iterable[TorchBuild], axis: str) -> list[str]:
    return sorted({getattr(build, axis) for build in builds}, key=natural_order)


def _list(values: Iterable[str]) -> str:
    return f"[{', '.join(values)}]"


def _still_true(
    rules: Iterable[Exclusion], product: Set[TorchBuild], wanted: Set[TorchBuild]
) -> Iterator[Exclusion]:
    """The rules that hide nothing wanted, without the names that the lists no longer have."""
    names = {axis: {name for build in product for name in build.names(axis)} for axis in AXES}
    for rule in rules:
        if any(map(rule.matches, product)) and not any(map(rule.matches, wanted)):
            kept = (
                (axis, tuple(n for n in chosen if n in names[axis])) for axis, chosen in rule.keys
            )
            yield replace(rule, keys=tuple(kept))


def _widest_exclusion(build: TorchBuild, wanted: Collection[TorchBuild], reason: str) -> Exclusion:
    """It always names the torch release, so that it says nothing of later ones."""
    choices = (axes for size in (1, 2, 3) for axes in itertools.combinations(AXES[1:], size))
    rules = (
        Exclusion(tuple((axis, (getattr(build, axis),)) for axis in ("torch", *axes)), reason)
        for axes in choices
    )
    return next(rule for rule in rules if not any(map(rule.matches, wanted)))


def _exclusion_lines(rules: Iterable[Exclusion]) -> Iterator[str]:
    for rule in rules:
        plain = re.fullmatch(r"[A-Za-z][\w ,.'-]*\.", rule.reason)
        lines = [f"{axis}: {_list(each) if each[1:] else each[0]}" for axis, each in rule.keys]
        lines += [f"reason: {rule.reason if plain else json.dumps(rule.reason)}"]
        lines += ["deliberate: true"] if rule.deliberate else []
        yield from (f"  {' ' if index else '-'} {line}" for index, line in enumerate(lines))
