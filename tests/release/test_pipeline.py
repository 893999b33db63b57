"""What the hosted run publishes after each kind of failure, and what a rerun repeats."""

import json
from dataclasses import replace

import pytest

from flash_attn_dist import RELEASE
from flash_attn_dist.errors import Problem
from flash_attn_dist.release import pipeline
from flash_attn_dist.release.folder import release_inputs
from flash_attn_dist.release.jobs import group_cells
from tests.fetch import servers
from tests.fetch.releases import ROOT, write_release
from tests.release.indexes import write_torch_index

WINDOWS, LINUX = "cu12-windows-x86_64", "cu12-linux-x86_64"


@pytest.fixture
def small(matrix):
    cells = tuple(cell for cell in matrix.cells if cell.torch == "2.4" and cell.cuda == "12.1")
    return replace(matrix, wheels=(matrix.wheel(LINUX), matrix.wheel(WINDOWS)), cells=cells)


@pytest.fixture
def check(small, tmp_path, monkeypatch):
    """Checks a wheel's groups, and returns the cells that were tried."""
    for spec in small.wheels:
        (tmp_path / spec.file).write_text(spec.name)

    def check(wheel, fails=None):
        tried = []

        def check_cell(cell, *_):
            if cell.python == fails:
                raise Problem("it failed")
            tried.append(cell)

        monkeypatch.setattr(pipeline, "check_cell", check_cell)
        for group, cells in group_cells(small.cells).items():
            if cells[0].wheel == wheel:
                pipeline.check(small, group, tmp_path, gpu=False)
        return tried

    return check


@pytest.fixture
def passed(small, tmp_path):
    return lambda: [spec.name for spec in pipeline.passed_wheels(small, tmp_path)]


def test_every_cell_is_tried_once(small, check, passed):
    assert sorted(map(str, check(LINUX) + check(WINDOWS))) == sorted(map(str, small.cells))
    assert check(LINUX) == []
    assert passed() == [LINUX, WINDOWS]


def test_an_experimental_wheel_may_fail(small, check, passed, tmp_path):
    check(LINUX)
    with pytest.raises(Problem, match="it failed"):
        check(WINDOWS, fails="3.12")
    assert passed() == [LINUX]
    (tmp_path / small.wheel(WINDOWS).file).unlink()
    assert passed() == [LINUX]


def test_any_other_failure_publishes_nothing(small, check, tmp_path):
    check(LINUX)
    (tmp_path / small.wheel(LINUX).file).write_text("not the file that was checked")
    with pytest.raises(Problem, match=f"nothing is released: {LINUX} has not passed"):
        pipeline.gather(small, tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_tag_must_name_the_release(matrix):
    outputs = pipeline.plan(matrix, f"v{RELEASE}", None)
    assert (outputs["needed"], len(json.loads(outputs["builds"]))) == ("true", len(matrix.wheels))
    with pytest.raises(Problem, match="does not name this release"):
        pipeline.plan(matrix, "v9.9.9", None)


def test_a_published_release_is_neither_repeated_nor_changed(matrix, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    manifest = write_release(tmp_path / RELEASE).with_name("manifest.json")
    inputs = {"inputs": release_inputs(matrix, ROOT)}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | inputs))
    assert pipeline.plan(matrix, None, tmp_path)["needed"] == "false"
    for edit in (
        {"versions": ("2.6.3",)},
        {"cells": matrix.cells[1:]},
        {"wheels": matrix.wheels[1:]},
    ):
        with pytest.raises(Problem, match="already published, from another matrix"):
            pipeline.plan(replace(matrix, **edit), None, tmp_path)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sources": "other"}))
    with pytest.raises(Problem, match="already published, from other sources"):
        pipeline.plan(matrix, None, tmp_path)


def test_an_experimental_torch_may_fail(small, check, tmp_path):
    check(LINUX)
    new = replace(small.cells[0], torch="2.99", experimental=True)
    assert new.wheel == LINUX
    wider = replace(small, cells=(*small.cells, new))
    assert [spec.name for spec in pipeline.passed_wheels(wider, tmp_path)] == [LINUX]


def test_an_adapter_with_another_number_stops_the_first_job(matrix, tmp_path, monkeypatch):
    (tmp_path / "flash_attn_3_dist").mkdir()
    (tmp_path / "flash_attn_3_dist/pyproject.toml").write_text('version = "3.0.0+0.0.1"')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Problem, match=r"pyproject\.toml does not name this release"):
        pipeline.plan(matrix, None, None)


def test_a_cell_that_pytorch_does_not_publish_stops_the_first_job(small, tmp_path, capfd):
    def plan(*published):
        write_torch_index(tmp_path / "whl", published)
        with servers.running(servers.Host, folder=tmp_path) as host:
            pipeline.plan(replace(small, torch_index=host.url + "/whl/{build}"), None, None, True)

    linux = [cell for cell in small.cells if cell.wheel == LINUX]
    plan(*linux)
    assert "does not publish torch 2.4+cu121 on windows-x86_64" in capfd.readouterr().err
    with pytest.raises(Problem, match=r"torch 2.4\+cu121 on linux-x86_64: Python 3.10\n"):
        plan(*linux[1:])
