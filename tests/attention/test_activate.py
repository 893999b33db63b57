"""PyTorch's own attention calls under `activate`. Naming a backend makes it take CPU calls too."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_attn
from flash_attn.api.pytorch import choice
from tests.attention.definition import assert_close, assert_gradient_close, attention
from tests.ranks import ROOT


@pytest.fixture
def active(on_device):
    with flash_attn.activate():
        yield on_device


def directions(on):
    return [kernel.direction for kernel in on.kernels]


def compare(function, *tensors, **options):
    given = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in given]
    out, wanted = function(*given, **options), imported_earlier(*exact, **options)
    assert_close(out, wanted)
    dout = torch.randn_like(out)
    out.backward(dout), wanted.backward(dout.double())
    for name, got, right in zip("qkv", given, exact, strict=False):
        assert_gradient_close(got.grad, right.grad, name)


def calls(on):
    q, (k, v) = on.randn(2, 4, 70, 64), on.randn(2, 2, 2, 70, 64)
    rows_first = on.randn(2, 70, 4, 64).transpose(1, 2)
    return {
        "plain": (on.randn(3, 2, 4, 70, 64), {}),
        "grouped": ((rows_first, k, v), {"is_causal": True, "enable_gqa": True, "scale": 0.1}),
        "top left": ((q[:, :2, :30], k, v), {"is_causal": True}),
        "masked": ((q[:, :2], k, v, on.randn(2, 1, 1, 70) > 0), {}),
        "biased": ((q[:, :2], k, v, on.randn(2, 70, 70)), {}),
    }


@pytest.mark.parametrize("backend", [None, "aot_eager"], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["plain", "grouped", "top left", "masked", "biased"])
def test_both_passes_are_ours(active, kind, backend):
    torch.compiler.reset()
    function = lambda *x, **options: imported_earlier(*x, **options)  # noqa: E731
    tensors, options = calls(active)[kind]
    fast = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    compare(fast, *tensors, **options)
    assert directions(active) == ["forward", "backward"]


@pytest.mark.slow
def test_inductor_follows_activation_despite_its_caches(on_device):
    def run():
        torch.compiler.reset()
        on_device.kernels.clear()
        for kind in ("grouped", "masked"):
            tensors, options = calls(on_device)[kind]
            compare(torch.compile(lambda *x, **o: imported_earlier(*x, **o)), *tensors, **options)
        return len(on_device.kernels)

    before = run()
    with flash_attn.activate():
        during = run()
    assert (before, during, run()) == (0, 4, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(active, mode):
    with mode():
        q = active.randn(2, 4, 70, 64)
        assert_close(imported_earlier(q, q, q), imported_earlier(*[q.double()] * 3))
    assert directions(active) == ["forward"]


def test_autocast(active):
    q = active.randn(2, 4, 70, 64, dtype=torch.float32)
    with torch.autocast(active.device, torch.bfloat16):
        out = imported_earlier(q, q, q)
    assert torch.equal(out, flash_attn.scaled_dot_product_attention(*[q.bfloat16()] * 3))


def test_handles_overlap_and_can_be_removed_twice(on_device):
    q = on_device.randn(1, 1, 8, 64)
    first, second = flash_attn.activate(), flash_attn.activate()
    for handle, total in ((first, 1), (first, 2), (second, 2)):
        handle.remove()
        imported_earlier(q, q, q)
        assert len(on_device.kernels) == total


def test_a_backward_pass_may_follow_removal(on_device):
    def function(*tensors):
        with flash_attn.activate():
            return imported_earlier(*tensors)

    compare(function, *on_device.randn(3, 2, 4, 70, 64))


def test_pytorch_keeps_what_it_is_asked_for_or_alone_serves(active):
    q = active.randn(2, 4, 20, 64, dtype=torch.float32).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        out = imported_earlier(*[q.bfloat16()] * 3)
    (gradient,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    gradient.sum().backward()
    imported_earlier(*[q.bfloat16().repeat(1, 1, 1, 10)] * 3)
    torch.vmap(torch.func.grad(lambda q: imported_earlier(q, q, q).sum()))(q.bfloat16())
    assert not active.kernels
    with pytest.raises(RuntimeError, match="same dtype"):
        imported_earlier(q.bfloat16(), q.half(), q.half())


@pytest.mark.parametrize("trains", [False, True])
def test_the_cpu_stays_with_pytorch_by_default(trains):
    q = torch.randn(1, 2, 8, 16, requires_grad=trains)
    wanted = imported_earlier(q, q, q, scale=0.1)
    with flash_attn.use_backend("auto"), flash_attn.activate(), flash_attn.record_kernels() as ran:
        assert torch.equal(imported_earlier(q, q, q, scale=0.1), wanted)
    assert not ran


def test_an_exported_program_has_none_of_our_operators(active):
    layer = torch.nn.MultiheadAttention(64, 1, device=active.device, dtype=torch.bfloat16)
    x, mask = active.randn(70, 2, 64), active.randn(70, 70)
    options = {"need_weights": False, "attn_mask": mask}
    program = torch.export.export(layer, (x, x, x), options).run_decompositions()
    assert "flash_attn" not in str(program.graph)


def test_a_policy_and_the_flop_counter_see_pytorchs_operator(active):
    q = active.randn(1, 4, 128, 64).requires_grad_()
    keep = [torch.ops.aten._scaled_dot_product_flash_attention.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, keep)
    block = lambda q: imported_earlier(2 * q, q, q).sin()  # noqa: E731
    checkpoint.checkpoint(block, q, use_reentrant=False, context_fn=contexts).sum().backward()
    assert directions(active) == ["forward", "backward"]
    with FlopCounterMode(display=False) as counter:
        imported_earlier(q, q, q)
    assert counter.get_total_flops() == 4 * 4 * 128 * 128 * 64


def test_transformer_encoder(on_device):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 128, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(on_device.device)
    x = on_device.randn(2, 70, 128, dtype=torch.float32)
    padding = torch.arange(70, device=x.device) >= on_device.ints([[70], [41]])
    wanted = model(x, src_key_padding_mask=padding)
    with flash_attn.activate(), torch.autocast(on_device.device, torch.float16):
        out = model(x, src_key_padding_mask=padding)
    assert (out - wanted).norm() < 0.005 * wanted.norm()
    assert directions(on_device) == ["forward"] * 2


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 3)], ids=str)
def test_varlen_attn(active, window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    given = [x.requires_grad_() for x in active.randn(3, 100, 2, 64)]
    exact = [x.detach().double().requires_grad_() for x in given]
    offsets = active.ints([0, 30, 100])
    out = varlen.varlen_attn(*given, offsets, offsets, 70, 70, window_size=window, scale=0.1)
    parts = zip(*(x[None].split([30, 70], 1) for x in exact), strict=True)
    wanted = torch.cat([attention(*x, window_size=window, softmax_scale=0.1)[0][0] for x in parts])
    assert_close(out, wanted)
    dout = torch.randn_like(out)
    out.backward(dout), wanted.backward(dout.double())
    for name, got, right in zip("qkv", given, exact, strict=True):
        assert_gradient_close(got.grad, right.grad, name)
    assert directions(active) == ["forward", "backward"]


def test_pytorchs_own_switch(on_device):
    if not hasattr(torch_attention, "restore_flash_attention_impl"):
        pytest.skip("this torch has no such switch")
    q = on_device.randn(1, 1, 8, 64)
    assert "flash-attn" in torch_attention.list_flash_attention_impls()
    torch_attention.activate_flash_attention_impl("flash-attn")
    imported_earlier(q, q, q)
    torch_attention.restore_flash_attention_impl()
    imported_earlier(q, q, q)
    assert len(on_device.kernels) == 1


@pytest.mark.parametrize(
    ("standing", "fused", "unfused"),
    [
        ("CHOSEN", True, True),
        ("FASTER", True, True),
        ("UNPROVEN", False, True),
        ("BEHIND", False, False),
    ],
)
def test_who_is_faster(standing, fused, unfused, monkeypatch):
    q, mask = torch.zeros(2, 4, 512, 64), torch.zeros(512, 512)
    is_faster = partial(choice.is_faster, choice.Standing[standing], q, q, q)
    monkeypatch.setattr(choice, "pytorch_choice", lambda *_: SDPBackend.CUDNN_ATTENTION.value)
    assert is_faster(None, 0) == is_faster(mask, 0) == is_faster(mask, 0.1) == fused
    monkeypatch.setattr(choice, "pytorch_choice", lambda *_: SDPBackend.MATH.value)
    assert is_faster(mask, 0.1) == unfused


def test_pytorch_keeps_masks_on_the_widest_heads(monkeypatch):
    monkeypatch.setattr(choice, "pytorch_choice", lambda *_: SDPBackend.CUDNN_ATTENTION.value)

    def is_ours(batch, queries, keys, dim=64, mask=None):
        q = torch.empty(batch, 16, queries, dim, device="meta")
        k = torch.empty(batch, 16, keys, dim, device="meta")
        return choice.is_faster(choice.Standing.FASTER, q, k, k, mask, 0.0)

    mask = torch.zeros(1)
    assert is_ours(8, 1, 8000, mask=mask) and is_ours(8, 999, 999, 256, mask)
    assert is_ours(8, 999, 999, 512) and not is_ours(8, 999, 999, 512, mask)


PROGRAM = """
import sys, torch, flash_attn, neighbour
with flash_attn.use_backend("reference"), flash_attn.record_kernels() as kernels:
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 16))
print(__name__, len(kernels), sys.argv[1:])
sys.exit(3)
"""


def python_m(*arguments, cwd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    command = [sys.executable, "-m", "flash_attn", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", [["my folder/train.py"], ["-m", "train"]], ids=["file", "module"]
)
def test_python_m_runs_a_program_activated(program, tmp_path, monkeypatch):
    folder = tmp_path / "my folder"
    folder.mkdir()
    Path(folder, "train.py").write_text(PROGRAM)
    Path(folder, "neighbour.py").touch()
    cwd = folder if "-m" in program else tmp_path
    done = python_m(*program, "-h", "a b", "-m", cwd=cwd, monkeypatch=monkeypatch)
    assert (done.stdout, done.stderr, done.returncode) == (
        "__main__ 1 ['-h', 'a b', '-m']\n",
        "",
        3,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["-m"], "usage"), (["-x"], "usage"), (["doctor"], "no script doctor")],
)
def test_python_m_names_a_bad_command_line(arguments, message):
    from flash_attn.__main__ import main

    with pytest.raises(SystemExit, match=message):
        main(arguments)
