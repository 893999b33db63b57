"""`flash-attn doctor --full` passes on sound kernels, and reports each kind of planted fault."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flash_attn import selfcheck
from tests.attention.test_planted_faults import plant, two_percent_on

pytestmark = pytest.mark.real_gpu

# Stands in every child process for a reference family with a fault in each of five features.
FAULTS = """
import os, sys, time

if sys.argv[0].endswith("features_child.py"):
    from flash_attn.backends import reference

    def forward(request, sizes, out, lse, real=reference.forward):
        real(request, sizes, out, lse)
        if request.softcap:
            out.mul_(1.02)
        elif request.chunk:
            out[0, 5, 0, 0] = float("nan")
        elif request.alibi_slopes is not None:
            raise RuntimeError("illegal instruction")
        elif request.sinks is not None:
            os._exit(3)
        elif request.indices is not None and request.page_table is not None:  # the last check
            time.sleep(1000)

    reference.forward = forward
"""


@pytest.mark.no_attention
@pytest.mark.leaves_hopper
@pytest.mark.parametrize("name", selfcheck.CHECKS)
def test_every_check_passes(on, name):
    outcome = selfcheck.run(name)
    assert outcome["status"] in (("ok",) if on.family == "reference" else ("ok", "absent")), outcome


@pytest.mark.parametrize("result", ["out", "dq", "dk", "dv"])
def test_a_result_two_percent_too_large(on, result, monkeypatch):
    plant(monkeypatch, two_percent_on(result))
    outcome = selfcheck.run("window")
    assert outcome["status"] == "wrong" and outcome["note"].startswith(f"{result} of ")


@pytest.mark.slow
def test_the_command_reports_every_kind_of_fault_and_goes_on(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join(map(str, (tmp_path, Path(__file__).parents[2])))
    done = subprocess.run(
        [sys.executable, "-m", "flash_attn_dist", "doctor", "--full", "--json", "--timeout", "60"],
        env=os.environ | {"PYTHONPATH": path, "FLASH_ATTN_BACKEND": "reference"},
        capture_output=True,
        text=True,
    )
    report = json.loads(done.stdout)
    assert [row["feature"] for row in report["features"]] == list(selfcheck.CHECKS)
    assert {
        row["feature"]: row["status"] for row in report["features"] if row["status"] != "ok"
    } == {
        "softcap": "wrong",
        "chunks": "wrong",
        "ALiBi": "failed",
        "sinks": "crashed",
        "indices: FP8 pages": "hung",
    }
    assert done.returncode == 1
    assert "2 check(s) gave a wrong result" in [problem["what"] for problem in report["problems"]]
