"""The suite's own comparisons must notice a small fault, on every family."""

import pytest
import torch

from flash_attn.dispatch import execute
from tests.attention import test_dense, test_kvcache, test_varlen

FORWARD_CHECKS = {
    "dense": lambda on: test_dense.compare(test_dense.make(on), causal=True),
    "packed": lambda on: test_varlen.compare(on, *test_varlen.LENGTHS["cross"]),
    "cache": lambda on: test_kvcache.test_head_sizes_and_groups(on, 128, 8),
}
CHECKS = pytest.mark.parametrize("check", FORWARD_CHECKS.values(), ids=FORWARD_CHECKS)


def plant(monkeypatch, spoil):
    """`spoil` gets the output, or the gradients, of each pass. No call is remembered."""
    real = execute._backend

    class Faulty:
        def forward(self, request, sizes, out, lse):
            real(request, sizes).forward(request, sizes, out, lse)
            spoil({"out": out})

        def backward(self, request, sizes, backprop, delta):
            real(request, sizes).backward(request, sizes, backprop, delta)
            spoil({"dq": backprop.dq, "dk": backprop.dk, "dv": backprop.dv})

    monkeypatch.setattr(execute, "_backend", lambda *_: Faulty())


def two_percent_on(name):
    return lambda results: results[name].mul_(1.02) if name in results else None


@CHECKS
def test_output_two_percent_too_large(on, check, monkeypatch):
    plant(monkeypatch, two_percent_on("out"))
    with pytest.raises(AssertionError, match=r"^out .* is off by"):
        check(on)


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_gradient_two_percent_too_large(on, layout, name, monkeypatch):
    plant(monkeypatch, two_percent_on(name))
    with pytest.raises(AssertionError, match=f"^{name} .* is off by"):
        FORWARD_CHECKS[layout](on)


@CHECKS
def test_one_key_dropped(on, check, monkeypatch):
    real = execute.check

    def without_the_first_key(request):
        sizes = real(request)
        if request.leftpad_k is None:
            request.leftpad_k = torch.ones(sizes.batch, dtype=torch.int32, device=on.device)
        return sizes

    monkeypatch.setattr(execute, "check", without_the_first_key)
    with pytest.raises(AssertionError, match="is off by"):
        check(on)
