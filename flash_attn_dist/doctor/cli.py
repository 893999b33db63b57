"""`flash-attn doctor`."""

from __future__ import annotations

import argparse
import json

from flash_attn_dist.doctor import report
from flash_attn_dist.doctor.diagnosis import diagnose
from flash_attn_dist.doctor.facts import gather
from flash_attn_dist.settings import Settings


def _run(arguments: argparse.Namespace) -> int:
    settings, bad_values = Settings().without_bad_values()
    facts = gather(settings)
    problems = [*bad_values, *diagnose(facts, settings)]
    warnings = settings.check()
    if arguments.json:
        print(json.dumps(report.as_json(facts, problems, warnings), indent=2, default=str))
    else:
        print(report.as_text(facts, problems, warnings))
    return 1 if problems else 0


def add_commands(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("doctor", help="check this install and make one attention call")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)
