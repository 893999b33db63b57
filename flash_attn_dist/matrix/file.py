"""Reads build_matrix.yaml, checks it, and expands it into cells."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flash_attn_dist.build.targets import parse_entry
from flash_attn_dist.device_code import OLDEST_SM
from flash_attn_dist.formats.systems import SYSTEMS
from flash_attn_dist.matrix.model import LOCAL, Cell, Matrix, WheelSpec, families
from flash_attn_dist.matrix.yaml_node import Node, suggestion
from flash_attn_dist.settings import FEATURES

FORMAT = "1"
MAX_CELLS = 20_000

_NAME = (r"[A-Za-z0-9][A-Za-z0-9_.-]{0,60}", "a name of letters, digits, '-', '_' and '.'")
_TORCH = (r"2\.([4-9]|[1-9][0-9])|[3-9]\.[0-9]{1,2}", "a torch release from 2.4 on, such as 2.10")
_PYTHON = (r"3\.1[0-2]|3\.(1[3-9]|[2-9][0-9])t?", "a Python from 3.10 on, such as 3.10 or 3.13t")
_CUDA = (r"[1-9][0-9]\.[0-9]|rocm[0-9]+(\.[0-9]+){1,2}", "a build, such as 12.6 or rocm7.2")
_SERVES = (rf"{_CUDA[0]}|[1-9][0-9]|rocm", "a CUDA major such as 12, a build such as 12.6, or rocm")
_NVCC = (r"(1[2-9]|[2-9][0-9])\.[0-9]+(\.[0-9]+)?", "an nvcc from 12.0 on, such as 12.9 or 12.9.86")
_AXES = ("torch", "cuda", "python", "os")


@dataclass(frozen=True)
class _Combination:
    torch: str
    cuda: str
    python: str
    os: str
    where: Node

    def names(self, axis: str) -> tuple[str, ...]:
        """What an exclusion may call its value on this axis."""
        return families(self.cuda) if axis == "cuda" else (getattr(self, axis),)


def read_matrix(file: Path) -> Matrix:
    optional = ("url", "torch_index", "gpu_runner", "exclude")
    top = Node.read(file).fields("format", "os", "wheels", "torch", optional=optional)
    top["format"].text(FORMAT, f"{FORMAT}, the only format that this release reads")
    runners = {
        os.choice(SYSTEMS, "system"): runner.text(*_NAME) for os, runner in top["os"].pairs()
    }
    wheels = _wheels(top["wheels"], runners)
    combinations = list(itertools.islice(_combinations(top["torch"], runners), MAX_CELLS + 1))
    if not 0 < len(combinations) <= MAX_CELLS:
        raise top["torch"].problem(
            f"a matrix must have 1 to {MAX_CELLS} cells", fix="check the lists under torch and os"
        )
    if "exclude" in top:
        combinations = _without_excluded(combinations, top["exclude"])
    return Matrix(
        wheels=wheels,
        cells=tuple(_cell(combination, wheels) for combination in combinations),
        runners=runners,
        url=_template(top.get("url"), "owner", "repository", "release"),
        torch_index=_template(top.get("torch_index"), "build"),
        gpu_runner=top["gpu_runner"].text(*_NAME) if "gpu_runner" in top else None,
    )


def _template(node: Node | None, *placeholders: str) -> str | None:
    if node is None:
        return None
    text = node.text(r"(https?|file)://\S+", "a URL that begins with https://")
    for name in re.findall(r"\{([^{}]*)\}", text):
        if name not in placeholders:
            raise node.problem(f"unknown placeholder {name!r}", fix=suggestion(name, placeholders))
    return text


def _wheels(section: Node, runners: dict[str, str]) -> tuple[WheelSpec, ...]:
    by_file: dict[str, WheelSpec] = {}
    for key, body in section.pairs():
        if (name := key.text(*_NAME)) == LOCAL:
            raise key.problem(f"the name {LOCAL!r} is reserved", fix="rename this wheel")
        wheel = _wheel(name, body, runners)
        if (earlier := by_file.setdefault(wheel.file, wheel)) is not wheel:
            raise key.problem(
                f"{name} and {earlier.name} would both be {wheel.file}",
                fix="keep one wheel for each system and CUDA major",
            )
    return tuple(by_file.values())


def _wheel(name: str, body: Node, runners: dict[str, str]) -> WheelSpec:
    compiled, common = ("os", "nvcc", "archs"), ("disable", "experimental")
    fields = body.fields("serves", optional=(*compiled, *common))
    serves = tuple(word.text(*_SERVES) for word in fields["serves"].words())
    experimental = "experimental" in fields and fields["experimental"].boolean()
    if all(map(_is_rocm, serves)) and fields.keys() <= {"serves", "experimental"}:
        return WheelSpec(name, serves=serves, experimental=experimental)
    body.fields("serves", *compiled, optional=common)
    if any(map(_is_rocm, serves)):
        raise fields["serves"].problem(
            "a wheel with CUDA kernels cannot serve ROCm",
            fix="give ROCm a wheel with `serves` alone",
        )
    flags = fields["disable"].words() if "disable" in fields else []
    return WheelSpec(
        name,
        system=SYSTEMS[fields["os"].choice(runners, "system")],
        serves=serves,
        nvcc=fields["nvcc"].text(*_NVCC),
        archs=tuple(sorted({sm for word in fields["archs"].words() for sm in _targets(word)})),
        disable=frozenset(flag.choice(FEATURES, "flag") for flag in flags),
        experimental=experimental,
    )


def _is_rocm(selector: str) -> bool:
    return selector.startswith("rocm")


def _targets(word: Node) -> tuple[int, ...]:
    targets = parse_entry(word.text())
    if not targets or min(targets) < OLDEST_SM:
        raise word.problem(
            f"{word.text()!r:.80} is not a GPU target with kernels",
            fix=f"write a compute capability from {OLDEST_SM} on, such as 90 or 12.0",
        )
    return targets


def _combinations(section: Node, runners: dict[str, str]) -> Iterator[_Combination]:
    for key, body in section.pairs():
        torch, fields = key.text(*_TORCH), body.fields("cuda", "python")
        pythons = [word.text(*_PYTHON) for word in fields["python"].words()]
        for cuda, python, os in itertools.product(fields["cuda"].words(), pythons, runners):
            yield _Combination(torch, cuda.text(*_CUDA), python, os, cuda)


def _without_excluded(combinations: list[_Combination], section: Node) -> list[_Combination]:
    known = {
        axis: dict.fromkeys(name for each in combinations for name in each.names(axis))
        for axis in _AXES
    }
    for entry in section.items():
        fields = entry.fields("reason", optional=_AXES)
        fields.pop("reason").text()
        if not fields:
            raise entry.problem("this entry excludes everything", fix=f"add one of {_AXES}")
        chosen = {
            axis: {word.choice(known[axis], axis) for word in node.words()}
            for axis, node in fields.items()
        }
        combinations = [
            each
            for each in combinations
            if any(names.isdisjoint(each.names(axis)) for axis, names in chosen.items())
        ]
    return combinations


def _cell(each: _Combination, wheels: tuple[WheelSpec, ...]) -> Cell:
    serving = [wheel.name for wheel in wheels if wheel.covers(each.cuda, each.os)]
    cell = Cell(each.torch, each.cuda, each.python, each.os, " and ".join(serving))
    if not serving:
        raise each.where.problem(
            f"no wheel serves {cell}",
            fix=f"add {families(each.cuda)[1]} to the `serves` of a wheel for {each.os}, "
            "or exclude these cells with a reason",
        )
    if len(serving) > 1:
        raise each.where.problem(f"{cell.wheel} all serve {cell}", fix="narrow their `serves`")
    return cell
