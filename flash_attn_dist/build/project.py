"""The build that this process is part of. The backend and setup.py share it, and probe once."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from flash_attn_dist import machine
from flash_attn_dist.build import requirements
from flash_attn_dist.build.plan import Plan, PurePlan
from flash_attn_dist.build.survey import Survey
from flash_attn_dist.errors import Problem
from flash_attn_dist.fingerprint import PACKAGE
from flash_attn_dist.settings import Settings

ROOT = PACKAGE.parent


@cache
def survey() -> Survey:
    return Survey(machine.probe(), Settings())


@cache
def current_plan() -> Plan | PurePlan:
    return survey().plan()


def missing_tools() -> list[str]:
    plan = current_plan()
    return plan.tools.missing if isinstance(plan, Plan) else []


def insist_on_base() -> None:
    """If the build cannot even start, name the missing tools too: one command must mend all."""
    if missing := requirements.missing_base(ROOT):
        with suppress(Problem):  # a machine that cannot compile may still get a prebuilt wheel
            missing += missing_tools()
        requirements.insist_on(missing)
