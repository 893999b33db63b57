"""The workflows, as their linters and cibuildwheel judge them. test_rehearsal.py runs them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from flash_attn_dist.release import environment, pipeline
from tests.build.toy import REPOSITORY

RELEASE = (REPOSITORY / ".github/workflows/release.yml").read_text()


def output(*arguments, **settings):
    done = subprocess.run(
        arguments, cwd=REPOSITORY, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not shutil.which("actionlint") and "CI" not in os.environ, reason="not on PATH")
def test_actionlint():
    assert output("actionlint", *REPOSITORY.glob(".github/workflows/*")) == ""


def test_zizmor():
    assert "No findings" in output("zizmor", "--offline", "--persona", "pedantic", ".github")


@pytest.mark.parametrize(
    ("platform", "arch", "identifier"),
    [
        ("linux", "x86_64", "cp312-manylinux_x86_64"),
        ("linux", "aarch64", "cp312-manylinux_aarch64"),
        ("windows", "AMD64", "cp312-win_amd64"),
    ],
)
def test_cibuildwheel_builds_once_for_all_pythons(platform, arch, identifier):
    options = ["--print-build-identifiers", "--platform", platform, "--archs", arch]
    assert output(sys.executable, "-m", "cibuildwheel", *options).split() == [identifier]


def test_cibuildwheel_passes_the_settings_and_the_compilers_into_its_container(matrix):
    from cibuildwheel.options import CommandLineArguments, Options

    settings = environment.wheel_settings(matrix.wheel("cu12-linux-x86_64"))
    arguments = CommandLineArguments.defaults()
    arguments.package_dir = REPOSITORY
    env = settings | environment.container_settings(settings, [Path("/my cache"), Path("/code")])
    options = Options("linux", arguments, env).build_options("cp312-manylinux_x86_64")
    assert options.environment.as_dictionary({}) == settings
    assert options.container_engine.create_args == (
        "--volume=/my cache:/my cache:ro",
        "--volume=/code:/code:ro",
    )
    assert not options.repair_command


def test_the_workflow_passes_on_every_output_of_the_plan(matrix):
    outputs = set(re.findall(r"steps\.plan\.outputs\.(\w+)", RELEASE))
    assert outputs == set(pipeline.plan(matrix, None, None))


def test_timeouts_are_on_steps_and_end_before_the_jobs_own_limit():
    for job in yaml.safe_load(RELEASE)["jobs"].values():
        assert "timeout-minutes" not in job
        assert sum(step["timeout-minutes"] for step in job["steps"]) < 360
