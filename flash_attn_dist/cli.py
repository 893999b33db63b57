"""The `flash-attn` command. Exit status: 0 fine, 1 a problem, 2 wrong usage."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from flash_attn_dist import VERSION
from flash_attn_dist.build import cli as build
from flash_attn_dist.doctor import cli as doctor
from flash_attn_dist.errors import exit_on_problem
from flash_attn_dist.fetch import cli as fetch
from flash_attn_dist.release import cli as release
from flash_attn_dist.settings import reference_table

_INTERRUPTED = 130


def _list_settings(arguments: argparse.Namespace) -> int:
    print(reference_table())
    return 0


@exit_on_problem()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flash-attn", description="Build, release, fetch and diagnose flash-attn."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (doctor, build, fetch, release):
        module.add_commands(subparsers)
    listing = subparsers.add_parser("settings", help="list the environment variables")
    listing.set_defaults(run=_list_settings)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
