"""Python for Windows, under Wine, uses the Windows wheel."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from flash_attn_dist import VERSION
from flash_attn_dist.formats.manifest import File, Manifest, Wheel
from flash_attn_dist.record import BuildRecord
from tests.build.toy import REPOSITORY
from tests.fetch.releases import SOURCES
from tests.stand_in.builds import clean_environ
from tests.stand_in.harness import HERE, Programs

pytestmark = pytest.mark.slow


def on_z(path):
    """As Wine shows a Linux path to Windows programs."""
    return "Z:" + str(path).replace("/", "\\")


@pytest.fixture
def wine(windows, tmp_path):
    def wine(*command, cwd=tmp_path, status=0, **settings):
        # Python does not start under Wine unless all three standard streams are pipes.
        done = subprocess.run(
            [*windows.emulator, *command],
            cwd=cwd,
            env=windows.environ | {"FLASH_ATTN_CACHE_DIR": on_z(tmp_path / "cache")} | settings,
            input="",
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return wine


@pytest.fixture
def python(provided):
    return provided("TEST_WINDOWS_PYTHON") / "python.exe"


def build_wheel(folder, settings):
    skip = shutil.ignore_patterns(".*", "__pycache__", "*.so", "tests", "docs", "*.egg-info")
    source = shutil.copytree(REPOSITORY, folder / "source", ignore=skip)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source]
    subprocess.run(command, env=clean_environ() | settings, check=True, capture_output=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def write_manifest(wheel):
    with zipfile.ZipFile(wheel) as archive:
        record = BuildRecord.from_binary(archive.read("flash_attn_dist/flash_attn.dll"))
    entry = Wheel("cu13-windows-x86_64", "cu13", File.of(wheel), record)
    (wheel.parent / "manifest.json").write_text(Manifest(VERSION, SOURCES, (entry,)).to_json())


def test_pip_the_doctor_attention_calls_and_fetch(wine, python, windows, slim_build, tmp_path):
    wheel = build_wheel(tmp_path / "release", windows.settings(slim_build))
    assert wheel.name.endswith("-py3-none-win_amd64.whl")
    venv = tmp_path / "my venv é"
    wine(python, "-m", "venv", "--system-site-packages", "--without-pip", on_z(venv))
    python, command = venv / "Scripts/python.exe", venv / "Scripts/flash-attn.exe"
    wine(python, "-m", "pip", "install", "--no-index", "--no-compile", on_z(wheel))
    library = venv / "Lib/site-packages/flash_attn_dist/flash_attn.dll"

    report = json.loads(wine(command, "doctor", "--json"))
    assert (report["problems"], report["machine"]["system"]) == ([], "win32")
    assert "90a" in report["libraries"][on_z(library)]["cubins"]

    stand_in = Programs.build(tmp_path, windows.cxx, windows=True).driver
    assert "backward: " in wine(python, on_z(HERE / "drive.py"), on_z(stand_in))

    content = library.read_bytes()
    library.unlink()
    write_manifest(wheel)
    fetched = json.loads(wine(command, "fetch", "--json", FLASH_ATTN_WHEEL_URL=on_z(wheel.parent)))
    [cached] = (tmp_path / "cache").rglob("flash_attn.dll")
    assert fetched["library"] == on_z(cached) and cached.read_bytes() == content
    assert "backward: " in wine(python, on_z(HERE / "drive.py"), on_z(stand_in))


@pytest.mark.parametrize("file", sorted(f.name for f in REPOSITORY.glob("tests/fetch/test_*.py")))
def test_the_fetch_tests_pass(wine, python, tmp_path, file):
    options = ("-q", "-p", "no:cacheprovider", f"--basetemp={on_z(tmp_path / 'base')}")
    assert " passed" in wine(
        python, "-m", "pytest", *options, f"tests/fetch/{file}", cwd=REPOSITORY
    )
