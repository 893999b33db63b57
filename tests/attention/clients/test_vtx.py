"""Evo 2 (vtx) has its own Python layer over `flash_attn_2_cuda`, so it gets its own process."""

import os
import subprocess
import sys

import pytest
import torch

from tests.attention.clients.loading import needs
from tests.ranks import ROOT


@needs("vortex")
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="its layers need a GPU")
def test_attention_layer(tmp_path):
    """It writes a log into its working directory."""
    command = [sys.executable, "-m", "tests.attention.clients.vtx_block", "cuda"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "3 calls agree" in done.stdout, done.stderr
