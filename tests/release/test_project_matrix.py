"""The project's own build_matrix.yaml, and what is derived from it."""

import pytest

from flash_attn_dist import RELEASE, VERSION
from flash_attn_dist.matrix.tables import matrix_tables
from tests.build.toy import REPOSITORY


@pytest.mark.parametrize(
    ("combination", "wheel"),
    [
        ("2.4 11.8 3.10 linux-x86_64", "cu12-linux-x86_64"),
        ("2.9 13.0 3.14t linux-aarch64", "cu13-linux-aarch64"),
        ("2.10 12.8 3.10 windows-x86_64", "cu12-windows-x86_64"),
        ("2.8 rocm6.4 3.12 linux-x86_64", "rocm"),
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
    docs = (REPOSITORY / "docs/installing.md").read_text(encoding="utf-8")
    assert matrix_tables(matrix) in docs, "paste in the output of `flash-attn matrix`"


def test_flash_attn_3_has_this_releases_version_and_pin():
    project = (REPOSITORY / "flash_attn_3_dist/pyproject.toml").read_text()
    assert f'version = "3.0.0+{RELEASE}"' in project
    assert f'"flash-attn=={VERSION}"' in project
