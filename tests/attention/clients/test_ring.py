"""Ring attention in real processes, with gloo on the CPU."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.attention.clients.loading import needs
from tests.ranks import ROOT, torchrun

HERE = Path(__file__).parent


def test_example_matches_one_process():
    errors = re.findall(
        r"at most (\d\.\de[-+]\d\d)", torchrun(ROOT / "examples/ring_attention.py", 2)
    )
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


@pytest.mark.skipif(not importlib.util.find_spec("ring_flash_attn"), reason="needs ring-flash-attn")
def test_ring_flash_attn():
    assert torchrun(HERE / "ring_flash_attn_rank.py", 2).count("agrees") == 2 * 5


@needs("openrlhf")
def test_openrlhf():
    assert torchrun(HERE / "openrlhf_rank.py", 2).count("agrees") == 2


@needs("yunchang")
def test_yunchang():
    assert torchrun(HERE / "yunchang_rank.py", 4).count("agrees") == 4 * 3
