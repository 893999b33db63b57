import os
import shutil
import subprocess
import sys

import pytest

from flash_attn_dist.settings import NAMES
from tests.build.fakes import fake_nvcc, program
from tests.build.toy import make_toy


@pytest.fixture
def environ(tmp_path):
    """This process's environment without its build settings, and with a private cache."""
    foreign = {*NAMES, "PYTHONPATH"}
    clean = {name: value for name, value in os.environ.items() if name not in foreign}
    return clean | {"FLASH_ATTN_CACHE_DIR": str(tmp_path / "cache")}


@pytest.fixture
def bare_bin(tmp_path):
    """A folder for PATH with ninja and a g++ that does nothing, and no nvcc."""
    folder = program(tmp_path / "bin/g++", "echo g++ 12").parent
    (folder / "ninja").symlink_to(shutil.which("ninja"))
    return folder


@pytest.fixture
def toy(tmp_path):
    return make_toy(tmp_path / "toy")


@pytest.fixture
def fake_cuda(tmp_path, environ):
    """Makes `environ` build for sm_90 with a fake nvcc. Returns its home."""
    home = tmp_path / "cuda"
    fake_nvcc(home, "12.9")
    environ.update(CUDA_HOME=str(home), FLASH_ATTN_CUDA_ARCHS="90")
    return home


@pytest.fixture
def run(environ, tmp_path):
    """Runs a command under `environ`; by default it must succeed."""

    def run(*command, cwd=tmp_path, status=0, **settings):
        done = subprocess.run(
            command,
            cwd=cwd,
            env=environ | settings,
            capture_output=True,
            text=True,
            start_new_session=True,  # away from the terminal, where builds show their progress
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(run, toy):
    """Runs `flash-attn` from the toy."""

    def cli(*arguments, cwd=toy, **options):
        return run(sys.executable, "-m", "flash_attn_dist", *arguments, cwd=cwd, **options)

    return cli
