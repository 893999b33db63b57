"""Ring attention in real processes, with gloo on the CPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def torchrun(script, ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launcher, *options, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_example_matches_one_process():
    errors = re.findall(
        r"at most (\d\.\de[-+]\d\d)", torchrun(ROOT / "examples/ring_attention.py", 2)
    )
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


@pytest.mark.skipif(not importlib.util.find_spec("ring_flash_attn"), reason="needs ring-flash-attn")
def test_ring_flash_attn():
    assert torchrun(HERE / "ring_flash_attn_rank.py", 2).count("agrees") == 2 * 5
