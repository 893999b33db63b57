"""Hands setuptools the commands from flash_attn_dist. docs/building.md lists the settings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))  # `python -I` and embedded Pythons do not

from flash_attn_dist.build.survey import insist_on_base
from flash_attn_dist.errors import exit_on_problem

with exit_on_problem():
    insist_on_base()  # before setuptools is imported: it may be missing or too old

    from setuptools import setup

    from flash_attn_dist.build.setuptools_commands import setup_arguments

    setup(**setup_arguments())
