"""The project's own build_matrix.yaml, and what is derived from it."""

import pytest

from flash_attn_dist import INTERFACE_VERSION, RELEASE, VERSION
from flash_attn_dist.build.targets import RELEASE_TARGETS
from flash_attn_dist.doctor.clients import FALLBACK_VERSIONS
from flash_attn_dist.matrix.file import read_matrix
from flash_attn_dist.matrix.tables import matrix_tables
from flash_attn_dist.release.builder import adapter_folders
from flash_attn_dist.release.jobs import gpu_codes
from tests.build.toy import REPOSITORY


@pytest.mark.parametrize(
    ("combination", "wheel"),
    [
        ("2.4 11.8 3.10 linux-x86_64", "cu12-linux-x86_64"),
        ("2.9 13.0 3.14t linux-aarch64", "cu13-linux-aarch64"),
        ("2.10 12.8 3.10 windows-x86_64", "cu12-windows-x86_64"),
        ("2.8 rocm6.4 3.12 linux-x86_64", "rocm"),
        ("2.15 13.2 3.15t linux-x86_64", "cu13-linux-x86_64"),
        ("2.14 13.2 3.15 linux-x86_64", None),
        ("2.4 12.4 3.13 linux-x86_64", None),
        ("2.8 13.0 3.12 linux-x86_64", None),
        ("2.7 12.6 3.12 linux-aarch64", None),
        ("2.13 13.0 3.13t linux-x86_64", None),
        ("2.8 rocm6.4 3.12 windows-x86_64", None),
    ],
)
def test_it_has_the_builds_that_exist_and_no_others(matrix, combination, wheel):
    wheels = {f"{c.torch} {c.cuda} {c.python} {c.os}": c.wheel for c in matrix.cells}
    assert wheels.get(combination) == wheel


def test_few_wheels_serve_it(matrix):
    assert len(matrix.wheels) <= 8
    assert {cell.wheel for cell in matrix.cells} == {spec.name for spec in matrix.wheels}


def test_the_docs_hold_its_tables(matrix):
    docs = (REPOSITORY / "docs/platforms.md").read_text(encoding="utf-8")
    assert matrix_tables(matrix) in docs, "paste in the output of `flash-attn matrix`"


@pytest.mark.parametrize("folder", adapter_folders(REPOSITORY), ids=lambda folder: folder.name)
def test_an_adapter_has_this_releases_version_and_pin(folder):
    project = (folder / "pyproject.toml").read_text()
    assert f'.0.0+{RELEASE}"' in project
    assert f'"flash-attn=={VERSION}"' in project


def test_it_offers_every_version_that_the_doctor_recommends(matrix):
    assert set(FALLBACK_VERSIONS) <= {INTERFACE_VERSION, *matrix.versions}


def test_every_system_has_the_releases_targets_from_one_compile_for_each_nvcc(matrix):
    but_thor = tuple(sm for sm in RELEASE_TARGETS if sm != 110)
    built = {(spec.nvcc[:2], spec.archs) for spec in matrix.wheels if spec.system}
    assert built == {("12", but_thor), ("13", RELEASE_TARGETS)}
    assert 80 in matrix.wheel("cu12-linux-aarch64").archs
    assert [len(specs) for specs in gpu_codes(matrix).values()] == [3, 3]


def test_only_windows_is_experimental(matrix):
    assert all(spec.experimental == ("windows" in spec.name) for spec in matrix.wheels)


def test_the_first_releases_matrix_keeps_its_meaning():
    old = read_matrix(REPOSITORY / "tests/release/data/matrix-1.yaml")
    assert (len(old.wheels), len(old.cells), old.versions) == (7, 695, ())
    assert old.wheel("cu12-linux-aarch64").archs == (87, 90, 100, 110, 120)
    assert old.wheel("cu12-windows-x86_64").archs == (80, 90, 100, 120)
    assert [len(specs) for specs in gpu_codes(old).values()] == [2, 2, 1, 1]
