"""`flash-attn matrix --against-index`, against a loopback imitation of both indexes."""

import json
import random
import shutil
import subprocess
from dataclasses import replace

import pytest

from flash_attn_dist.cli import main
from flash_attn_dist.matrix.file import read_matrix
from flash_attn_dist.matrix.model import TorchBuild
from flash_attn_dist.matrix.upstream import builds_in
from tests.build.toy import REPOSITORY
from tests.fetch import servers
from tests.release.indexes import write_pypi, write_torch_index


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs the command on a copy of the project's matrix, where these builds are published."""
    monkeypatch.chdir(tmp_path)
    with servers.running(servers.Host, folder=tmp_path / "www") as host:
        text = (REPOSITORY / "build_matrix.yaml").read_text()
        text = text.replace("https://download.pytorch.org", host.url)
        (tmp_path / "build_matrix.yaml").write_text(f"{text}\npypi_index: {host.url}/simple\n")

        def compare(builds, on_pypi=("2.8.3.post2",), options=("--json",)):
            shutil.rmtree(host.folder, ignore_errors=True)
            write_torch_index(host.folder / "whl", builds)
            write_pypi(host.folder / "simple", on_pypi)
            try:
                failed = bool(main(["matrix", "--against-index", *options]))
            except SystemExit as stop:
                failed = "differs from what is published" in str(stop)
                assert failed, stop
            return failed, capsys.readouterr().out

        yield compare


@pytest.fixture
def builds(matrix):
    return {cell.torch_build for cell in matrix.cells}


def apply(output):
    subprocess.run(["git", "apply"], input=output, text=True, check=True)


def test_what_is_left_out_on_purpose_is_no_difference(compare, builds):
    more = {
        TorchBuild("2.5", "rocm6.2", "3.12", "linux-x86_64"),  # excluded deliberately
        TorchBuild("2.9", "rocm6.3", "3.12", "linux-x86_64"),  # not its newest ROCm
        TorchBuild("2.3", "12.1", "3.12", "linux-x86_64"),
        TorchBuild("2.8", "12.8", "3.9", "linux-x86_64"),
    }
    failed, text = compare(builds | more, ("2.8.3.post3", "3.0.0b1"), options=())
    assert (failed, text) == (False, "The matrix agrees with PyTorch's index and with PyPI.\n")


def test_each_kind_of_difference_is_listed_and_the_edit_mends_it(compare, builds, tmp_path):
    new = {replace(build, torch="2.17") for build in builds if build.torch == "2.16"}
    gone = TorchBuild("2.9", "12.9", "3.14t", "windows-x86_64")
    published, on_pypi = (builds | new) - {gone}, ("2.8.3.post2", "2.8.4")
    failed, text = compare(published, on_pypi, options=())
    lacking, unpublished, winning = text.split("\n\n")[:3]
    assert failed and "torch 2.17+cu134 on linux-aarch64: Python 3.11, 3.12" in lacking
    assert unpublished.endswith("\n  torch 2.9+cu129 on windows-x86_64: Python 3.14t")
    assert winning.endswith("\n  2.8.4")
    apply(text)
    assert not compare(published, on_pypi)[0]
    edited = read_matrix(tmp_path / "build_matrix.yaml")
    assert edited.versions[-2:] == ("2.8.4", "2.8.4.post99")
    assert {cell.torch for cell in edited.cells if cell.experimental} == {"2.15", "2.16", "2.17"}
    assert "# Transformer Engine 2.10 to 2.14" in (tmp_path / "build_matrix.yaml").read_text()


def test_after_any_changes_the_edit_gives_exactly_the_published_cells(
    compare, builds, matrix, tmp_path
):
    rng = random.Random(0)
    excluded = [
        build for build in matrix.excluded if "rocm" not in build.cuda and build.cuda != "11.8"
    ]
    for _ in range(4):
        axis, sample = rng.choice(["torch", "cuda", "python"]), rng.choice(matrix.cells)
        kept = {b for b in builds if getattr(b, axis) != getattr(sample, axis)}
        published = kept - {cell.torch_build for cell in rng.sample(matrix.cells, 15)}
        published |= {build for build in rng.sample(excluded, 5) if build.torch != "2.4"}
        apply(json.loads(compare(published)[1])["patch"])
        cells = {cell.torch_build for cell in read_matrix(tmp_path / "build_matrix.yaml").cells}
        assert cells == published


def test_a_cuda_that_no_wheel_serves_stays_a_difference(compare, builds):
    published = builds | {TorchBuild("2.16", "14.0", "3.12", "linux-x86_64")}
    for _ in range(2):
        failed, text = compare(published)
        assert failed and [build["cuda"] for build in json.loads(text)["lacking"]] == ["14.0"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("cu124/torch-2.4.0-cp310-cp310-linux_aarch64.whl", "2.4 12.4 3.10 linux-aarch64"),
        ("cu126/torch-2.6.0+cu126-cp313-cp313t-win_amd64.whl", "2.6 12.6 3.13t windows-x86_64"),
        ("cu121/torch-2.4.0+cpu-cp310-cp310-linux_x86_64.whl", None),
        ("cpu/torch-2.4.0-cp310-cp310-manylinux2014_aarch64.whl", None),
        ("cu126/torch-2.9.0.dev20250102+cu126-cp313-cp313-win_amd64.whl", None),
        ("cu126/torch-0.1.6.tar.gz", None),
    ],
)
def test_file_names(path, expected):
    assert list(builds_in(f"/whl/{path}")) == ([TorchBuild(*expected.split())] if expected else [])


def test_an_index_that_cannot_be_read_is_not_taken_for_an_empty_one(compare):
    with pytest.raises(AssertionError, match=r"(?s)is not there.*`torch_index`"):
        compare([])
