"""Which calls tell the library that it may round to 8 bits."""

from functools import partial

import flash_attn_interface as fa3
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flash_attn
from flash_attn import flash_attn_func, use_precision
from flash_attn.backends import selection
from flash_attn.backends.native import calls
from flash_attn.flash_attn_interface import _flash_attn_forward
from tests.attention.test_native_calls import ints, library, mock, randn  # noqa: F401


@pytest.fixture
def answers(mock, monkeypatch):  # noqa: F811
    """What each forward launch was told."""
    given, launch = [], mock.library.fa_forward

    def watched(struct, *workspace):
        given.append(bool(memoryview(struct).cast("q")[calls.ALLOW_INT8_WORD]))
        return launch(struct, *workspace)

    monkeypatch.setattr(mock.library, "fa_forward", watched)
    return given


def single_pass(q):
    return _flash_attn_forward(q, q, q, 0.0, None, False, -1, -1, 0.0, None, False)[0]


def pytorchs(q):
    return functional.scaled_dot_product_attention(q, q, q)


def packed(q):
    return flash_attn.flash_attn_varlen_func(q[0], q[0], q[0], ints(0, 8), ints(0, 8), 8, 8)


CALLS = {
    "dense": lambda q: flash_attn_func(q, q, q),
    "packed": packed,
    "cache": lambda q: flash_attn.flash_attn_with_kvcache(q, q, q),
    "single pass": single_pass,
    "FlashAttention-3": lambda q: fa3.flash_attn_func(q, q, q),
    "PyTorch's layout": lambda q: flash_attn.scaled_dot_product_attention(q, q, q),
    "activated": pytorchs,
}


@pytest.fixture
def activated(mock):  # noqa: F811
    with flash_attn.use_backend("reference"), flash_attn.activate():  # so that it takes CPU tensors
        yield


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_only_a_call_without_a_gradient_inside_the_block_may(mock, call):  # noqa: F811
    q = randn(1, 8, 2, 16)
    call(q)
    mock.saw(allow_int8=0)
    with use_precision("int8"):
        for _ in range(3):  # the later ones are remembered
            for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
                with mode():
                    call(q)
                mock.saw(allow_int8=1)
            call(q.clone().requires_grad_())
            mock.saw(allow_int8=0)
        with use_precision("exact"):
            call(q)
        mock.saw(allow_int8=0)
    call(q)
    mock.saw(allow_int8=0)


@pytest.mark.slow
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("name", ["dense", "activated"])
def test_a_compiled_call_follows_the_block_around_it(answers, name):
    torch.compiler.reset()
    call, q = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True), randn(1, 8, 2, 16)
    call(q)
    with use_precision("int8"):
        call(q)
        call(q.clone().requires_grad_())
    call(q)
    assert answers == [False, True, False, False]


@pytest.mark.slow
def test_a_block_inside_compiled_code_counts(answers):
    def call(q):
        with use_precision("exact"):
            return flash_attn_func(q, q, q)

    with use_precision("int8"):
        torch.compile(call, backend="eager")(randn(1, 8, 2, 16))
    assert answers == [False]


class ClientsFunction(torch.autograd.Function):
    """As ring attention has. Its backward pass needs the exact LSE."""

    @staticmethod
    def forward(ctx, q):
        return single_pass(q.detach().clone())

    @staticmethod
    def backward(ctx, dout):
        return single_pass(dout.contiguous())


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize(
    "call",
    [
        ClientsFunction.apply,
        partial(checkpoint, CALLS["dense"], use_reentrant=True),
        partial(checkpoint, CALLS["dense"], use_reentrant=False),
        lambda q: torch.ops.aten._scaled_dot_product_flash_attention(q, q, q)[0],
    ],
    ids=["function", "reentrant checkpoint", "checkpoint", "PyTorch's operator"],
)
def test_no_pass_that_serves_a_gradient_may(answers, call):
    with use_precision("int8"):
        call(randn(1, 8, 2, 16).requires_grad_()).sum().backward()
    assert answers and not any(answers)


@pytest.mark.parametrize(("text", "wanted"), [("int8", 1), (" INT8 ", 1), ("exact", 0), ("", 0)])
def test_the_setting(mock, monkeypatch, text, wanted):  # noqa: F811
    monkeypatch.setenv("FLASH_ATTN_PRECISION", text)
    selection.reset()
    CALLS["dense"](randn(1, 8, 2, 16))
    mock.saw(allow_int8=wanted)


def test_a_wrong_name_is_told_the_right_ones(mock, monkeypatch):  # noqa: F811
    with pytest.raises(RuntimeError, match=r"(?s)'fp8'.*exact, int8"), use_precision("fp8"):
        pass
    monkeypatch.setenv("FLASH_ATTN_PRECISION", "8")
    selection.reset()
    with pytest.raises(RuntimeError, match=r"(?s)FLASH_ATTN_PRECISION='8'.*int8"):
        CALLS["dense"](randn(1, 8, 2, 16))
