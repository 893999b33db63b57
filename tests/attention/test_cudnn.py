"""The `cudnn` backend keeps every guarantee. Small calls count as long here.

Without a GPU, stand-ins replace cuDNN, and the interpreter runs our kernels.
"""

import math
import random
import sys
from contextlib import ExitStack
from functools import partial

import flash_attn_interface as fa3
import pytest
import torch

import flash_attn
from flash_attn import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from flash_attn.backends import selection
from flash_attn.backends.cudnn import backend, choice, graphs, mending
from flash_attn.core import torch_compat
from flash_attn.flash_attn_interface import _flash_attn_backward
from flash_attn_dist.cudnn_versions import Versions
from tests.attention import cudnn_stand_ins
from tests.attention.conftest import Target, obstacle, poison_results
from tests.attention.definition import (
    assert_close,
    assert_gradient_close,
    assert_same_training,
    attention,
    offsets,
    packed_attention,
    rows_of,
)
from tests.stand_in.emulated import is_emulated

pytestmark = pytest.mark.sanitize


@pytest.fixture(params=[pytest.param("portable", marks=pytest.mark.gpu)])
def on(request, monkeypatch):
    """`on.operators` are the stand-ins, or None on a GPU."""
    torch.manual_seed(0)
    for name in ("_ANY_LENGTH", "_PACKED"):
        monkeypatch.setattr(choice, name, 1)
    for module in (choice, backend):
        monkeypatch.setattr(module, "LEAST_ROWS", 8)
    monkeypatch.setattr(backend, "_refused", set())
    poison_results(monkeypatch)
    with ExitStack() as stack:
        target = Target("cudnn", "cpu", stack.enter_context(flash_attn.record_kernels()))
        if is_emulated(request.param, request.node):
            stack.enter_context(request.getfixturevalue("emulator_of")(request.param).installed())
        elif reason := obstacle("portable") or backend.installed_versions().against_dense:
            pytest.skip(reason)
        else:
            target.device = "cuda"
        target.operators = cudnn_stand_ins.Operators() if target.device == "cpu" else None
        if target.operators:
            stack.callback(target.operators.library._destroy)
            monkeypatch.setitem(sys.modules, "cudnn", cudnn_stand_ins.frontend())
            monkeypatch.setattr(graphs, "_of_thread", graphs._OfThread())
            monkeypatch.setattr(
                backend, "installed_versions", lambda: Versions("2.11", 91900, "1.18")
            )
        stack.enter_context(flash_attn.use_backend("cudnn"))
        yield target


@pytest.fixture
def frontend(on):
    if reason := backend.installed_versions().against_packed:
        pytest.skip(reason)


def assert_all_by_cudnn(on, way):
    assert {kernel.name.rpartition("_")[0] for kernel in on.kernels} == {f"cudnn_{way}"}


def gradient_pairs(out, qkv, wanted, exact, dout):
    gradients = torch.autograd.grad(out, qkv, dout), torch.autograd.grad(wanted, exact, dout)
    return zip(*gradients, strict=True)


def dense_inputs(on, queries=130, keys=130, batch=2):
    shapes = {"q": (queries, 4), "k": (keys, 2), "v": (keys, 2)}
    return {name: on.randn(batch, *shape, 64) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("queries", "options"), [(130, {"causal": True}), (70, {"softmax_scale": 0.2})]
)
def test_dense_calls(on, queries, options):
    call = partial(flash_attn_func, **options, return_attn_probs=True)
    for _ in range(4):  # the later ones are remembered
        assert_same_training(dense_inputs(on, queries), call, partial(attention, **options))
    assert_all_by_cudnn(on, "dense")


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "misaligned": lambda x: torch.cat((x, x), -1)[..., 1:65].copy_(x),
    "every other row": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides_share_no_wrong_plan(on, layout):
    for change_inputs, change_dout in [(torch.clone,) * 2, (torch.clone, layout), (layout, layout)]:
        qkv = [change_inputs(x).detach().requires_grad_() for x in dense_inputs(on).values()]
        out, dout = flash_attn_func(*qkv), change_dout(on.randn(2, 130, 4, 64))
        exact = [x.detach().double().requires_grad_() for x in qkv]
        wanted = attention(*exact)[0]
        assert out.is_contiguous()
        assert_close(out, wanted)
        for got, right in gradient_pairs(out, qkv, wanted, exact, dout):
            assert_gradient_close(got, right)
    assert_all_by_cudnn(on, "dense")


def test_a_stacked_gradient_is_filled(on):
    call = partial(flash_attn_qkvpacked_func, causal=True, return_attn_probs=True)
    inputs = {"qkv": on.randn(2, 130, 3, 2, 64)}
    for _ in range(4):
        assert_same_training(inputs, call, lambda qkv: attention(*qkv.unbind(2), causal=True))
    assert_all_by_cudnn(on, "dense")


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_pytorchs_layout(on, is_contiguous):
    for learns in (False, False, *[True] * 5):
        qkv = [on.randn(2, 130, 2, 64).transpose(1, 2) for _ in "qkv"]
        qkv = [(x.contiguous() if is_contiguous else x).requires_grad_(learns) for x in qkv]
        exact = [x.detach().double().requires_grad_() for x in qkv]
        out = flash_attn.scaled_dot_product_attention(*qkv, is_causal=True)
        wanted = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
        assert_close(out, wanted)
        if learns:
            dout = torch.randn_like(out)
            for got, right in gradient_pairs(out, qkv, wanted, exact, dout):
                assert_gradient_close(got, right)
    assert_all_by_cudnn(on, "dense")


def test_compiled_calls_inference_mode_and_other_interfaces(on):
    call = torch.compile(fa3.flash_attn_func, backend="aot_eager", fullgraph=True)
    qkv, dout = [x.requires_grad_() for x in dense_inputs(on).values()], on.randn(2, 130, 4, 64)
    exact = [x.detach().double().requires_grad_() for x in qkv]
    out, wanted = call(*qkv, causal=True), attention(*exact, causal=True)[0]
    for got, right in gradient_pairs(out, qkv, wanted, exact, dout):
        assert_gradient_close(got, right)
    with torch.inference_mode():
        inputs = dense_inputs(on)
        assert_close(fa3.flash_attn_func(**inputs), attention(**inputs)[0])
    assert_all_by_cudnn(on, "dense")


def test_results_are_not_copied(on):
    if not on.operators:
        pytest.skip("only the stand-ins tell their addresses")
    qkv = [x.requires_grad_() for x in dense_inputs(on).values()]
    out = flash_attn_func(*qkv)
    assert out.data_ptr() == on.operators.results[0]
    assert [x.data_ptr() for x in torch.autograd.grad(out, qkv, out)] == on.operators.results


def test_a_callers_buffers_are_kept_after_the_same_pass_under_autograd(on):
    qkv, dout = [x.requires_grad_() for x in dense_inputs(on).values()], on.randn(2, 130, 4, 64)
    out, lse, _ = flash_attn_func(*qkv, return_attn_probs=True)
    wanted = torch.autograd.grad(out, qkv, dout)
    buffers = [torch.empty_like(x) for x in qkv]
    views = [x[:] for x in buffers]
    with torch.no_grad():
        options = 0.0, None, False, -1, -1, 0.0, None, False
        _flash_attn_backward(dout, *qkv, out, lse, *buffers, *options)
    for got, right in zip(views, wanted, strict=True):
        assert_gradient_close(got, right)


def test_a_single_pass_fills_its_buffers_and_returns_delta(on):
    """As in ring attention: the output and the LSE cover more keys than the pass has."""
    q, k, v = dense_inputs(on, 130, 260).values()
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    (out, lse), dout = attention(*exact), torch.randn_like(q)
    wanted = torch.autograd.grad(out, exact, dout)
    out, lse = out.detach().to(q.dtype), lse.detach().float()
    k, v, options = k[:, :130], v[:, :130], (0.0, None, False, -1, -1, 0.0, None, False)
    for _ in range(2):
        dq, dk, dv = torch.empty_like(q), k.new_empty(2, 260, 2, 64)[:, :130], torch.empty_like(v)
        addresses = dq.data_ptr(), dv.data_ptr()
        delta = _flash_attn_backward(dout, q, k, v, out, lse, dq, dk, dv, *options)
        assert_gradient_close(dk, wanted[1][:, :130])
        assert_gradient_close(dv, wanted[2][:, :130])
        assert_close(delta, (dout.double() * out).sum(-1).mT, "delta")
        assert addresses == (dq.data_ptr(), dv.data_ptr())
    assert_all_by_cudnn(on, "dense")


def check_huge_scores(on, **options):
    """They are in the second sequence only, and each row's own key has all of its weight."""
    for _ in range(4):
        inputs = dense_inputs(on)
        inputs["k"][1] = torch.nn.functional.normalize(inputs["k"][1], dim=-1) * 1e5
        inputs["q"][1] = inputs["k"][1].repeat_interleave(2, 1)
        qkv = [x.requires_grad_() for x in inputs.values()]
        out, dout = flash_attn_func(*qkv, **options), on.randn(2, 130, 4, 64)
        exact = [x.detach().double().requires_grad_() for x in qkv]
        wanted = attention(*exact, **options)[0]
        assert_close(out, wanted)
        for got, right in gradient_pairs(out, qkv, wanted, exact, dout):
            assert got.isfinite().all()
            assert_gradient_close(got[0], right[0])


def test_huge_scores_are_mended(on):
    check_huge_scores(on, causal=True)
    assert_all_by_cudnn(on, "dense")


@pytest.mark.parametrize(("queries", "causal"), [(130, True), (70, False)])
def test_a_mended_sequence_gets_the_right_gradients(on, monkeypatch, queries, causal):
    """Here every LSE counts as huge, and cuDNN's own gradients are spoilt."""
    by_cudnn = torch_compat.cudnn_backward
    monkeypatch.setattr(mending, "_HUGE", 0.0)
    monkeypatch.setattr(torch_compat, "cudnn_backward", lambda *x: [g + 1 for g in by_cudnn(*x)])
    call = partial(flash_attn_func, causal=causal, return_attn_probs=True)
    for _ in range(4):
        assert_same_training(dense_inputs(on, queries), call, partial(attention, causal=causal))
    assert_all_by_cudnn(on, "dense")


def test_huge_scores_are_mended_in_a_window(on, frontend):
    check_huge_scores(on, window_size=(40, 0))
    assert_all_by_cudnn(on, "packed")


@pytest.mark.parametrize("window", [(40, 0), (30, 20), (-1, 20)], ids=str)
def test_windows(on, frontend, window):
    call = partial(flash_attn_func, window_size=window, return_attn_probs=True)
    assert_same_training(dense_inputs(on), call, partial(attention, window_size=window))
    assert_all_by_cudnn(on, "packed")


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (33, 0)}], ids=str)
@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"),
    [([192, 0, 1, 67],) * 2, ([70, 30, 90, 0, 50], [70, 0, 101, 19, 50])],
    ids=["square", "not all square"],
)
def test_packed_calls(on, frontend, q_lengths, k_lengths, options):
    """The buffers of offsets end in zeros, the rows in NaN, and the longest length is too small."""
    total = sum(q_lengths)
    inputs = {name: x[0] for name, x in dense_inputs(on, total + 9, total + 9, 1).items()}
    for tensor in inputs.values():
        tensor[total:] = math.nan
    bounds = [on.ints([*offsets(lengths), 0, -1]) for lengths in (q_lengths, k_lengths)]
    rows = {"q_rows": rows_of(q_lengths), "k_rows": rows_of(k_lengths)}

    def call(q, k, v):
        return flash_attn_varlen_func(q, k, v, *bounds, 60, 60, **options, return_attn_probs=True)

    assert_same_training(inputs, call, partial(packed_attention, **rows, **options))
    assert_all_by_cudnn(on, "packed")


def test_nan_stays_in_its_sequence(on, frontend):
    qkv = [x[0].clone() for x in dense_inputs(on, 300, 300, 1).values()]
    qkv[2][100:200] = math.nan  # which leaves the LSE sound, so that nothing is mended
    qkv, bounds = [x.requires_grad_() for x in qkv], on.ints([0, 100, 200, 300])
    out = flash_attn_varlen_func(*qkv, bounds, bounds, 100, 100)
    for x in (out, *torch.autograd.grad(out, qkv, out)):
        assert x[:100].isfinite().all() and x[200:].isfinite().all()
    assert_all_by_cudnn(on, "packed")


def test_wrong_offsets_stay_inside_the_tensors(on, frontend):
    """The interpreter checks each address, and the frontend's stand-in each sequence."""
    rng = random.Random(0)
    for _ in range(5):
        values = [rng.choice((rng.randint(-9, 130), 2**31 - 1, -(2**31))) for _ in range(5)]
        qkv, bounds = [x.requires_grad_() for x in on.randn(3, 100, 2, 64)], on.ints(values)
        out = flash_attn_varlen_func(*qkv, bounds, bounds.roll(rng.randint(0, 1)), 100, 100)
        torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert_all_by_cudnn(on, "packed")


def test_a_gradient_through_the_lse_is_ours(on):
    call = partial(flash_attn_func, return_attn_probs=True)
    assert_same_training(dense_inputs(on), call, attention, through_lse=True)
    assert [kernel.family == "cudnn" for kernel in on.kernels] == [True, False]


def test_the_choice_does_not_follow_an_earlier_length(on):
    q, k, v = dense_inputs(on).values()
    for keys in (4, 130, 5):
        flash_attn_func(q, k[:, :keys], v[:, :keys])
    assert [kernel.family == "cudnn" for kernel in on.kernels] == [False, True, False]


def test_our_kernels_serve_where_cudnn_fails(on, monkeypatch):
    tries = []

    def fail(*arguments):
        tries.append(arguments)
        raise RuntimeError("No valid execution plans built.\nMore lines.")

    monkeypatch.setattr(torch_compat, "cudnn_forward", fail)
    monkeypatch.setattr(torch_compat, "cudnn_backward", fail)
    selection._warn_once.cache_clear()
    call = partial(flash_attn_func, return_attn_probs=True)
    with pytest.warns(RuntimeWarning, match=r"cuDNN failed \(No valid.*built.\)") as warned:
        for _ in range(2):
            assert_same_training(dense_inputs(on), call, attention)
            selection.reset()
    assert (len(warned), len(tries)) == (1, 2)


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_graph_follows_its_inputs(on, is_packed):
    if is_packed and (reason := backend.installed_versions().against_packed):
        pytest.skip(reason)
    qkv = [x[0].clone().requires_grad_() for x in dense_inputs(on, 300, 300, 1).values()]
    bounds, dout = on.ints([0, 100, 300]), on.randn(300, 4, 64)

    def step():
        if is_packed:
            out = flash_attn_varlen_func(*qkv, bounds, bounds, 300, 300, causal=True)
        else:
            out = flash_attn_func(*(x[None] for x in qkv), causal=True)[0]
        return out.detach(), *torch.autograd.grad(out, qkv, dout)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    bounds[1] = 222
    qkv[2].detach().normal_()
    graph.replay()
    for got, wanted in zip(replayed, step(), strict=True):
        assert_gradient_close(got, wanted)
    assert_all_by_cudnn(on, "packed" if is_packed else "dense")
