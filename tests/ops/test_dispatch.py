"""When the Triton kernels are used."""

import importlib.util
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch

from flash_attn.ops.fused import dispatch
from tests.ranks import ROOT

triton_serves = dispatch._triton_serves.__wrapped__


@pytest.fixture
def driver(monkeypatch):
    """Triton's, on a pretended sm_90."""
    runtime = MagicMock()
    monkeypatch.setitem(sys.modules, "triton.runtime", runtime)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    return runtime.driver.active


def test_old_gpus_and_a_missing_triton_get_pytorch(driver, monkeypatch):
    assert triton_serves(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
        assert not triton_serves(0)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert not triton_serves(0)


def test_a_triton_that_cannot_start_gives_a_warning(driver):
    driver.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(RuntimeWarning, match="C compiler.*slower PyTorch operations"):
        assert not triton_serves(0)


def test_every_module_imports_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import flash_attn.losses.cross_entropy, flash_attn.modules.mha, flash_attn.modules.mlp
import flash_attn.ops.triton.layer_norm, flash_attn.utils.distributed
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
