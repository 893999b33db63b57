"""torch.compile, torch.export and the operators' contracts."""

import flash_attn_interface as fa3
import pytest
import torch
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode

import flash_attn
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn import flash_attn_interface as interface
from flash_attn.core.request import Backprop, Request
from flash_attn.dispatch import operators
from flash_attn.layers.rotary import apply_rotary_emb
from tests.attention.definition import assert_close


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_same_gradients(first, second, *inputs):
    results = []
    for function in (first, second):
        torch.manual_seed(1)
        out = function(*inputs)
        learnt = [tensor for tensor in inputs if tensor.requires_grad]
        results.append((out, *torch.autograd.grad(out.float().square().sum(), learnt)))
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted, roundings=2)


def model(qkv, sinks, cu):
    q, k, v = qkv.unbind(2)
    rows = qkv.shape[1]
    dense, lse, _ = flash_attn_func(q, k, v, causal=True, s_aux=sinks, return_attn_probs=True)
    flat = q.flatten(0, 1)
    packed = flash_attn_varlen_func(flat, flat, flat, cu, cu, rows, cu.diff().max())
    stacked = flash_attn.flash_attn_qkvpacked_func(qkv, window_size=(9, 0))
    chunked = fa3.flash_attn_func(q, k, v, attention_chunk=16)
    return dense * lse.mT[..., None].to(q.dtype) + packed.view_as(q) + stacked + chunked


def model_inputs(on, batch, rows):
    qkv, sinks = on.randn(batch, rows, 3, 2, 64), on.randn(2) + 3
    return qkv.requires_grad_(), sinks.requires_grad_(), on.ints(range(0, batch * rows + 1, rows))


def test_training_compiles_once_for_all_lengths(on_device):
    fast = compiled(model, dynamic=True)
    assert_same_gradients(fast, model, *model_inputs(on_device, 5, 40))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_gradients(fast, model, *model_inputs(on_device, 7, 77))


@torch._inductor.config.patch(fx_graph_cache=False)  # its key misses changes to the gradient rule
def test_inductor_trains_and_updates_a_cache(on_device):
    def step(qkv, store, used):
        new = qkv.detach()[:, :1, 0]
        served = flash_attn_with_kvcache(new, store[0], store[1], new, new, cache_seqlens=used)
        return flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), served

    qkv, store = model_inputs(on_device, 2, 40)[0], on_device.randn(2, 2, 30, 2, 64)
    results = []
    for function in (compiled(step, "inductor"), step):
        cache = store.clone()
        out, served = function(qkv, cache, on_device.ints([3, 20]))
        results.append((out, served, cache, *torch.autograd.grad(out, qkv, out.detach())))
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted)


def test_cache_call_with_a_growing_int_length(on_device):
    fast = compiled(flash_attn_with_kvcache, dynamic=True)
    k_cache, v_cache, new = (on_device.randn(2, rows, 2, 64) for rows in (30, 30, 1))
    for length in (5, 6, 7):
        out = fast(new, k_cache, v_cache, new, new, cache_seqlens=length)
        assert torch.equal(v_cache[:, length], new[:, 0])
        assert_close(out, flash_attn_with_kvcache(new, k_cache, v_cache, cache_seqlens=length + 1))


def test_longest_length_from_item(on_device):
    def layer(q, cu):
        longest = cu.diff().max().item()
        return flash_attn_varlen_func(q, q, q, cu, cu, longest, longest)

    q = on_device.randn(40, 2, 64).requires_grad_()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same_gradients(compiled(layer), layer, q, on_device.ints([0, 9, 40]))


def test_dropout_autocast_and_rotary(on_device):
    def layer(q, table):
        with torch.autocast(on_device.device, torch.bfloat16):
            q = apply_rotary_emb(q, table.cos(), table.sin())
            out, _, dropout_map = flash_attn_func(q, q, q, 0.5, return_attn_probs=True)
            return (out - flash_attn_func(q, q, q, 0.5)) * dropout_map.amax()

    q = on_device.randn(2, 40, 2, 64, dtype=torch.float32).requires_grad_()
    table = on_device.randn(40, 8, dtype=torch.float32)
    assert layer(q, table).dtype == torch.bfloat16
    assert_same_gradients(compiled(layer), layer, q, table)


def both_passes(q):
    options = 0.0, 0.1, True, -1, -1, 0.0, None
    out, lse, _, state = interface._wrapped_flash_attn_forward(q, q, q, *options, False)
    gradients = [torch.empty_like(q) for _ in "qkv"]
    interface._wrapped_flash_attn_backward(q, q, q, q, out, lse, *gradients, *options, True, state)
    return torch.stack([out, *gradients])


def test_private_operators(on_device):
    q = on_device.randn(2, 40, 2, 64)
    assert torch.equal(compiled(both_passes)(q), both_passes(q))


class Model(torch.nn.Module):
    def forward(self, qkv, sinks, cu):
        return model(qkv, sinks, cu)


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_exported_program_trains_at_other_lengths(on_device, strict):
    shapes = {1: torch.export.Dim("rows", min=4, max=4096)}, None, None
    example = model_inputs(on_device, 2, 40)
    program = torch.export.export(Model(), example, dynamic_shapes=shapes, strict=strict)
    assert "flash_attn.forward" in str(program.graph)
    assert_same_gradients(program.module(), model, *model_inputs(on_device, 2, 77))


def test_opcheck(on_device):
    q, k, v, dq, dk, dv = (on_device.randn(2, 9, 2, 64) for _ in range(6))
    ops, used = torch.ops.flash_attn, on_device.ints([1, 2])
    append = Request(q, k, v, seqused_k=used, k_new=dk[:, :2], v_new=dv[:, :2])
    torch.library.opcheck(ops.append_and_forward.default, operators.flatten(append))

    options = 0.0, 0.1, True, -1, -1, 0.0, None
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *options, False)
    backprop = Backprop(out, lse, torch.randn_like(out), None, dq, dk, dv)
    request = Request(q, k, v, 0.1, window_right=0, deterministic=True)
    torch.library.opcheck(ops.backward.default, operators.backward_arguments(request, backprop))
    torch.library.opcheck(interface._wrapped_flash_attn_forward, (q, k, v, *options, False))
    arguments = out, q, k, v, out, lse, dq, dk, dv, *options, True
    torch.library.opcheck(interface._wrapped_flash_attn_backward, arguments)

    request.sinks = on_device.randn(2)
    for tensor in (q, k, v, request.sinks):
        tensor.requires_grad_()
    torch.library.opcheck(ops.forward.default, operators.flatten(request))


def test_dispatch_mode_sees_one_operator_for_each_pass(on_device):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(str(operator))
            return operator(*arguments, **(options or {}))

    q, seen = on_device.randn(1, 9, 2, 64).requires_grad_(), []
    with Spy():
        flash_attn_func(q, q, q).sum().backward()
    ours = [name for name in seen if "flash_attn" in name]
    assert ours == ["flash_attn.forward.default", "flash_attn.backward.default"]


def test_meta_tensors():
    q, cu = torch.empty(9, 2, 64, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
    out = flash_attn_varlen_func(q, q, q[..., :8], cu, cu, 5, 5)
    assert out.is_meta and out.shape == (9, 2, 8)
