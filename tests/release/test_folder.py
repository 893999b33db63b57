"""The folder of a release: its pages, and the order in which it changes."""

import json
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urldefrag

import pytest

from flash_attn_dist import VERSION
from flash_attn_dist.errors import Problem
from flash_attn_dist.formats.manifest import File, Manifest, sha256_of
from flash_attn_dist.release.folder import ReleaseFolder
from tests.fetch.releases import entry

CU12, CU13 = entry("win_amd64"), entry("manylinux_2_28_aarch64", "13.0.88")
OTHERS = (f"flash_attn-{VERSION}.tar.gz", "flash_attn_3-3.0.0+0.1.0-py3-none-any.whl")


@pytest.fixture
def out(tmp_path):
    return ReleaseFolder(tmp_path / "release")


def publish(out, *wheels):
    def staged(name):
        (out.staging / name).write_text(name)
        return File.of(out.staging / name)

    out.prepare()
    wheels = tuple(replace(wheel, content=staged(wheel.content.file)) for wheel in wheels)
    out.publish(Manifest(VERSION, "sources", wheels, tuple(map(staged, OTHERS))))


def linked(page):
    """The files that an index page leads to, once their hashes are checked."""
    names = []
    for link, fragment in map(urldefrag, re.findall(r'href="([^"]*)"', page.read_text())):
        assert fragment == f"sha256={sha256_of(page.parent / unquote(link))}"
        names.append(Path(unquote(link)).name)
    return names


def test_each_cuda_major_has_its_index(out):
    publish(out, CU12, CU13)
    for wheel in (CU12, CU13):
        index = out.path / wheel.index
        assert linked(index / "flash-attn/index.html") == [wheel.content.file, OTHERS[0]]
        assert linked(index / "flash-attn-3/index.html") == [OTHERS[1]]
        assert 'href="flash-attn-3/"' in (index / "index.html").read_text()


def test_the_page_gets_its_data_as_text(out):
    publish(out, CU12, entry("manylinux_2_28_aarch64", "13.0.88", disabled=("</script>",)))
    page = (out.path / "index.html").read_text()
    wheels = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["wheels"]
    assert [(wheel["system"], wheel["minDriver"], wheel["disabled"]) for wheel in wheels] == [
        ("Windows", 525, []),
        ("Linux aarch64", 580, ["</script>"]),
    ]


def test_whenever_there_is_a_manifest_its_files_are_there(out, monkeypatch):
    publish(out, CU12)
    seen, move = [], Path.replace

    def watched(source, target):
        seen.append(out.manifest())
        return move(source, target)

    monkeypatch.setattr(Path, "replace", watched)
    publish(out, CU13)
    assert set(seen) == {None}
    assert all(file.is_at(out.path / file.file) for file in out.manifest().files)


def test_a_new_release_removes_the_old_ones_files_and_no_others(out):
    publish(out, CU12, CU13)
    (out.path / "notes.txt").touch()
    publish(out, CU13)
    names = {file.relative_to(out.path).parts[0] for file in out.path.rglob("*.*")}
    assert names == {CU13.content.file, *OTHERS, "cu13", "index.html", "manifest.json", "notes.txt"}


@pytest.mark.parametrize("name", ["index.html", "manifest.json"])
def test_someone_elses_folder_is_left_alone(out, name):
    out.path.mkdir()
    (out.path / name).write_text("mine")
    with pytest.raises(Problem, match="choose another folder"):
        out.prepare()
    assert [file.name for file in out.path.iterdir()] == [name]
