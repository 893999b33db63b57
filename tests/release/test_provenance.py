"""Which files a release ships, and whether a commit holds them."""

import pytest
from setuptools.command.egg_info import FileList

from flash_attn_dist.formats.manifest import Provenance
from flash_attn_dist.release.folder import release_inputs
from flash_attn_dist.release.provenance import provenance_of, shipped_files
from tests.release.toy import commit_all, make_releasable_toy


@pytest.fixture
def root(tmp_path):
    return make_releasable_toy(tmp_path / "toy")


@pytest.mark.parametrize(
    "name",
    [
        "flash_attn_4_dist/cute/interface.py",
        "flash_attn_3_dist/LICENSE",
        "flash_attn_dist/site/templates/page.js",
        "notices/cutlass.txt",
        "README.md",
        "docs/new.md",
    ],
)
def test_an_edit_to_any_shipped_file_needs_a_new_number(root, matrix, name):
    before = release_inputs(matrix, root)
    for unshipped in ("reports/h100.json", "flash_attn/__pycache__/a.pyc", "flash_attn_dist/a.so"):
        (root / unshipped).parent.mkdir(exist_ok=True)
        (root / unshipped).touch()
    assert release_inputs(matrix, root) == before
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text("edited")
    assert release_inputs(matrix, root) != before


def test_what_installing_an_adapter_leaves_is_not_shipped(root, monkeypatch):
    before = shipped_files(root)
    for left in ("build/lib/flash_attn_3/removed.py", "flash_attn_3.egg-info/PKG-INFO"):
        (file := root / "flash_attn_3_dist" / left).parent.mkdir(parents=True)
        file.touch()
    monkeypatch.chdir(root)
    in_sdist = FileList()
    for line in (root / "MANIFEST.in").read_text().splitlines():
        if not line.startswith("#"):
            in_sdist.process_template_line(line)
    assert set(in_sdist.files) == shipped_files(root).keys() == before.keys()


def test_the_commit_and_whether_it_holds_the_sources(root):
    def found():
        return provenance_of(root, shipped_files(root), "https://x.test")

    (root.parent / "other").touch()
    commit_all(root.parent, "other")
    assert found() == Provenance(None, None, "https://x.test")
    commit = commit_all(root)
    (root / "manifest.json").touch()  # what a release leaves in the checkout
    assert found() == Provenance(commit, True, "https://x.test")
    for name in ("csrc/untracked.cuh", "flash_attn/__init__.py"):
        (root / name).write_text("edited")
        assert found().clean is False
        commit_all(root)
        assert found().clean
