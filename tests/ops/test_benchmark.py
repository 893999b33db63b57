"""The benchmark's fused operators. Nothing here asserts a speed."""

import torch

from flash_attn.benchmark.command import main
from flash_attn.benchmark.fused import cases
from flash_attn.benchmark.results import COPY, EAGER, OURS, Results, Row


def test_contenders_compute_the_same_thing(on_device):
    for case in cases(torch.device(on_device.device), 128):
        if "dropout" not in case.name:
            inputs = [on_device.randn(*shape) for shape in case.shapes]
            wanted = case.eager(*inputs)
            torch.testing.assert_close(case.ours(*inputs), wanted, atol=0.05, rtol=0.02)


def test_every_case_runs_and_the_copy_is_no_rival(on_device, tmp_path):
    assert main(["--toy", "--only", "fused", "memory", "--json", str(tmp_path / "run.json")]) == 0
    groups = Results.load(tmp_path / "run.json").groups()
    assert all(set(row.figures) == {OURS, EAGER, COPY} for row in groups["fused"])
    assert ("memory" in groups) == torch.cuda.is_available()
    assert Row("fused", "", "", {OURS: 2.0, EAGER: 8.0, COPY: 1.0}).speedup() == 4
    assert Row("memory", "", "", {OURS: 0.0, EAGER: 8.0}).speedup() is None
