"""Installs in unusual places: an old Python, a locked home, a frozen app, a cached wheel."""

import ast
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from flash_attn_dist import VERSION, library
from flash_attn_dist.machine import Gpu
from flash_attn_dist.record import library_name
from flash_attn_dist.settings import Settings
from tests.build.toy import REPOSITORY
from tests.fetch import releases

FIND = (
    "from flash_attn_dist import library, machine;"
    "print(library.find_library(machine.Gpu('H100', 90), None).path)"
)
NOBODY = 65534


def test_a_home_that_cannot_be_read(monkeypatch):
    with tempfile.TemporaryDirectory() as name:
        folder, user = Path(name), os.geteuid()
        folder.chmod(0o755)
        (folder / "home").mkdir(mode=0)
        (folder / library_name()).write_bytes(releases.library())
        monkeypatch.setattr(library, "PACKAGE", folder)
        monkeypatch.setattr(library, "package_fingerprint", lambda: releases.RECORD.fingerprint)
        settings = Settings({"XDG_CACHE_HOME": str(folder / "home/.cache")})
        os.seteuid(user or NOBODY)  # permissions do not stop root
        try:
            with pytest.raises(PermissionError):
                settings.cache_dir.stat()
            found = library.find_library(Gpu("H100", 90), None, settings)
        finally:
            os.seteuid(user)
    assert found.path == folder / library_name()


@pytest.mark.parametrize("entry", ["import flash_attn_dist.build.backend", "import setup"])
def test_python_3_9_is_told_what_is_needed(run, entry):
    for first in ("setup.py", "flash_attn_dist/__init__.py"):
        ast.parse((REPOSITORY / first).read_text(), feature_version=(3, 8))
    as_old = f"import sys; sys.version_info = (3, 9, 0); {entry}"
    message = run(sys.executable, "-c", as_old, cwd=REPOSITORY, status=1).stderr
    assert message.startswith("error: flash-attn needs Python 3.10")


@pytest.fixture
def pure_install(run, toy, tmp_path):
    """A folder with the toy, built under FLASH_ATTENTION_SKIP_CUDA_BUILD."""
    options = ("--no-build-isolation", "--no-deps", "--target", tmp_path / "site")
    install = (sys.executable, "-m", "uv", "pip", "install", *options, toy)
    run(*install, FLASH_ATTENTION_SKIP_CUDA_BUILD="1", FLASH_ATTN_CUDA_ARCHS="90")
    (tmp_path / "site/torch.py").write_text("raise ImportError('left out, for speed')")
    return tmp_path / "site"


@pytest.mark.slow
def test_a_wheel_without_kernels_says_how_it_came_to_be(run, pure_install):
    first_call = run(sys.executable, "-c", FIND, cwd=pure_install, status=1).stderr
    doctor = run(sys.executable, "-m", "flash_attn_dist", "doctor", cwd=pure_install, status=1)
    for message in (first_call, doctor.stdout):
        assert "built under FLASH_ATTENTION_SKIP_CUDA_BUILD" in message
        assert "uv cache clean flash-attn" in message


@pytest.mark.slow
def test_an_installed_wheel_can_plan(run, pure_install, tmp_path):
    """It has none of the sources that a checkout compares with a release's."""
    wheel = releases.write_release(tmp_path / "release")
    (pure_install / "flash_attn_dist/fingerprint.txt").write_text(releases.RECORD.fingerprint)
    plan = (sys.executable, "-m", "flash_attn_dist", "plan", "--json")
    mirror = {"FLASH_ATTN_WHEEL_URL": str(wheel.parent), "CUDA_HOME": str(tmp_path / "no cuda")}
    shown = run(*plan, cwd=pure_install, **mirror).stdout
    assert json.loads(shown)["prebuilt"]["wheel"] == wheel.name


@pytest.mark.slow
def test_an_app_frozen_by_pyinstaller(run, pure_install, tmp_path):
    package = pure_install / "flash_attn_dist"
    record = replace(releases.RECORD, fingerprint=(package / "fingerprint.txt").read_text())
    (tmp_path / "record.c").write_text(f'const char record[] = R"({record.to_json()})";')
    run("gcc", "-shared", "record.c", "-o", package / library_name())
    (tmp_path / "app.py").write_text(
        f"{FIND}\nfrom importlib import metadata\nprint(metadata.version('flash-attn'))\n"
        "def attend():\n    import flash_attn\n"
    )
    large = ("triton", "transformers", "matplotlib", "einops", "numpy", "requests", "tqdm")
    others = [f"--exclude-module={name}" for name in large]
    freeze = (sys.executable, "-m", "PyInstaller", "--exclude-module=torch", *others, "app.py")
    run(*freeze, PYTHONPATH=str(pure_install))
    pure_install.rename(tmp_path / "gone")
    inside = tmp_path / "dist/app/_internal"
    path, version = run(tmp_path / "dist/app/app").stdout.split()
    assert (path, version) == (str(inside / "flash_attn_dist" / library_name()), VERSION)
    assert (inside / "flash_attn/backends/triton/kernels/forward.py").is_file()
