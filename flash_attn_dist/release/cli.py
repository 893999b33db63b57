"""`flash-attn matrix`, `release` and `pipeline`. Each imports its tools only when it runs."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flash_attn_dist.errors import Problem
from flash_attn_dist.release.tools import WHEEL_TOOLS, require

if TYPE_CHECKING:
    from flash_attn_dist.matrix.model import Matrix

_MATRIX = Path("build_matrix.yaml")


def add_commands(subparsers: Any) -> None:
    matrix = _add(subparsers, "matrix", _matrix, "check the build matrix and expand it into cells")
    matrix.add_argument("matrix", metavar="FILE", nargs="?", type=Path, default=_MATRIX)
    matrix.add_argument("--json", action="store_true", help="print every wheel and cell as JSON")

    release = _add(subparsers, "release", _release, "build, audit and index a release")
    _add_folder(release, "--out", "the release's folder")
    release.add_argument(
        "--only",
        metavar="WHEEL",
        action="append",
        default=[],
        help="a wheel of the matrix, or `local` for one that fits just this machine; repeatable",
    )
    release.add_argument("--url", help="where the folder will be served, if not as in the matrix")
    release.add_argument("--check", action="store_true", help="try each wheel in its cells here")
    _add_matrix(release)

    summary = "run one step of the hosted release"
    pipeline = subparsers.add_parser("pipeline", help=summary, description=summary)
    _add_steps(pipeline.add_subparsers(dest="step", required=True, metavar="STEP"))


def _add_steps(subparsers: Any) -> None:
    plan = _add(subparsers, "plan", _step, "print the jobs, as lines for $GITHUB_OUTPUT")
    plan.add_argument("--tag", help="the git tag, which must name this release")
    plan.add_argument("--site", metavar="DIR", type=Path, help="holds the published releases")

    build = _add(subparsers, "build", _step, "build and audit one wheel")
    build.add_argument("wheel", metavar="WHEEL")
    build.add_argument("--cibuildwheel", action="store_true", help="build with cibuildwheel")

    check = _add(subparsers, "check", _step, "try a wheel in one group of cells")
    check.add_argument("group", metavar="GROUP")
    check.add_argument("--gpu", action="store_true", help="run the call on the GPU")

    gather = _add(subparsers, "gather", _step, "make the release from the wheels that passed")
    _add_folder(gather, "--out", "the release's folder")

    for step in (build, check, gather):
        _add_folder(step, "--wheels", "holds the wheels and the receipts of their checks")
    for step in (plan, build, check, gather):
        _add_matrix(step)


def _add(
    subparsers: Any, name: str, action: Callable[[Namespace, Matrix], str], summary: str
) -> ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=_run, action=action)
    return parser


def _add_folder(parser: ArgumentParser, option: str, meaning: str) -> None:
    parser.add_argument(option, metavar="DIR", type=Path, required=True, help=meaning)


def _add_matrix(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--matrix", metavar="FILE", type=Path, default=_MATRIX, help=f"default: {_MATRIX}"
    )


def _run(args: Namespace) -> int:
    require("pyyaml", "packaging")
    from flash_attn_dist.matrix.file import read_matrix

    try:
        output = args.action(args, read_matrix(args.matrix))
    except OSError as error:
        raise Problem(str(error), fix="check that path, its permissions and the disk") from None
    print(output)
    return 0


def _matrix(args: Namespace, matrix: Matrix) -> str:
    from flash_attn_dist.matrix.tables import matrix_json, matrix_tables

    return json.dumps(matrix_json(matrix), indent=1) if args.json else matrix_tables(matrix)


def _release(args: Namespace, matrix: Matrix) -> str:
    require(*WHEEL_TOOLS, *(["uv"] if args.check else []))
    from flash_attn_dist.matrix.tables import release_summary
    from flash_attn_dist.release.local import release

    matrix = replace(matrix, url=args.url or matrix.url)
    return release_summary(release(matrix, args.out, args.only, args.check))


def _step(args: Namespace, matrix: Matrix) -> str:
    require(*WHEEL_TOOLS, "uv", "cibuildwheel")
    from flash_attn_dist.matrix.tables import release_summary
    from flash_attn_dist.release import pipeline

    match args.step:
        case "plan":
            outputs = pipeline.plan(matrix, args.tag, args.site)
            return "\n".join(f"{name}={value}" for name, value in outputs.items())
        case "build":
            return pipeline.build(matrix, args.wheel, args.wheels, args.cibuildwheel).content.file
        case "check":
            pipeline.check(matrix, args.group, args.wheels, args.gpu)
            return f"{args.group} passed"
        case _:
            return release_summary(pipeline.gather(matrix, args.wheels, args.out))
