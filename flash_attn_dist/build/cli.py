"""`flash-attn plan` and `flash-attn build`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from flash_attn_dist.build import report
from flash_attn_dist.build.compile import build_gpu_code, build_library
from flash_attn_dist.build.plan import PurePlan
from flash_attn_dist.build.survey import ROOT, current_plan, survey
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import PACKAGE, has_sources
from flash_attn_dist.formats.stamp import Stamp
from flash_attn_dist.record import library_name
from flash_attn_dist.support.commands import Commands, add_command
from flash_attn_dist.support.requires import FETCHING, require


def _prebuilt() -> tuple[str | None, list[str]]:
    """The wheel that `pip install` would take in place of this build, and what to say of that."""
    settings, spec = survey().settings, survey().spec
    if spec.pure or settings.force_build or not (settings.wheel_url or Stamp.under(ROOT).url):
        return None, []
    require(*FETCHING)
    from flash_attn_dist.fetch.fetcher import choose_prebuilt
    from flash_attn_dist.fetch.origin import NoOrigin

    listed = survey().listed_targets
    try:
        origin, choice = choose_prebuilt(ROOT, survey().machine, settings, listed, spec.disabled)
    except NoOrigin as nowhere:
        return None, [f"No prebuilt wheel is looked for: {nowhere.what}."]
    except Problem as problem:
        return None, [f"An install would stop before this build: {problem}"]
    if choice.wheel is None:
        return None, [f"No wheel at {origin.address} serves this build:", *choice.explanation()]
    file = choice.wheel.content.file
    return file, [
        f"An install compiles nothing: it takes the prebuilt {file} from {origin.address}.",
        "With FLASH_ATTENTION_FORCE_BUILD=1, this is the plan:",
    ]


def _plan(arguments: argparse.Namespace) -> int:
    wheel, remarks = _prebuilt()
    data: dict[str, object]
    try:
        plan = current_plan()
    except Problem as problem:
        if wheel is None:
            raise
        data, text = {"cannot_compile": str(problem)}, str(problem)
    else:
        data, text = report.as_json(plan), report.as_text(plan)
    data |= {"prebuilt": {"wheel": wheel, "notes": remarks}}
    print(json.dumps(data, indent=2) if arguments.json else "\n".join([*remarks, text]))
    return 0


def _build(arguments: argparse.Namespace) -> int:
    if not has_sources(ROOT):
        raise Problem(
            "this copy of flash-attn has no sources",
            fix="run `python -m flash_attn_dist build` in a checkout or an unpacked sdist",
        )
    require("tqdm")
    plan = current_plan()
    if isinstance(plan, PurePlan):
        raise Problem(report.headline(plan), fix="see `flash-attn plan` for the settings")
    if arguments.gpu_code:
        build_gpu_code(plan, ROOT, survey().settings, arguments.gpu_code)
        print(arguments.gpu_code)
        return 0
    library = arguments.out / library_name(survey().machine.system)
    build_library(plan, ROOT, survey().settings, library)
    print(library)
    return 0


def add_commands(commands: Commands) -> None:
    plan = add_command(commands, "plan", _plan, "show what a source build would do here")
    plan.add_argument("--json", action="store_true", help="print JSON")

    build = add_command(commands, "build", _build, "compile a checkout's kernel library")
    result = build.add_mutually_exclusive_group()
    result.add_argument(
        "--out", type=Path, default=PACKAGE, metavar="DIR", help="default: into the checkout"
    )
    result.add_argument(
        "--gpu-code",
        type=Path,
        metavar="DIR",
        help="make only the GPU code, for builds with FLASH_ATTN_GPU_CODE_DIR=DIR",
    )
