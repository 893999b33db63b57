"""`scaled_dot_product_attention`, against PyTorch's own in float64."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import flash_attn
from flash_attn import scaled_dot_product_attention as ours
from tests.attention.definition import assert_close, assert_gradient_close

pytestmark = pytest.mark.beyond_turing


def compare(*tensors, function=ours, **options):
    given = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in given]
    out, wanted = function(*given, **options), pytorchs(*exact, **options)
    assert_close(out, wanted)
    dout = torch.randn_like(out)
    out.backward(dout), wanted.backward(dout.double())
    for name, got, right in zip(["q", "k", "v", "mask"], given, exact, strict=False):
        if got.requires_grad:
            assert_gradient_close(got.grad.to(out.dtype), right.grad, name)
    return out


@pytest.mark.parametrize("lengths", [(150, 150), (70, 200), (200, 70), (1, 50)], ids=str)
def test_causal_mask_is_at_the_top_left(on, lengths):
    q, (k, v) = on.randn(2, 3, lengths[0], 64), on.randn(2, 2, 3, lengths[1], 64)
    compare(q, k, v, is_causal=True, scale=0.1)


LEADING_AXES = {
    "none": ((), (), ()),
    "one": ((3,), (3,), (3,)),
    "four": ((2, 1, 3, 2),) * 3,
    "shared keys": ((2, 3), (1, 1), (1, 1)),
    "shared queries": ((1,), (2, 3), (2, 3)),
    "k and v differ": ((2, 3), (2, 1), (3,)),
}


@pytest.mark.parametrize("leads", LEADING_AXES.values(), ids=LEADING_AXES)
def test_leading_axes(on, leads):
    sizes = (40, 64), (50, 64), (50, 32)
    compare(*(on.randn(*lead, *size) for lead, size in zip(leads, sizes, strict=True)))


@pytest.mark.parametrize("kv_heads", [(2, 2), (3, 2)], ids=str)
def test_gqa(on, kv_heads):
    compare(*(on.randn(2, heads, 40, 64) for heads in (6, *kv_heads)), enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool], ids=str)
@pytest.mark.parametrize(
    "lead", [(), (2, 1, 4), (3, 1), (2, 3, 4)], ids=["shared", "AlphaFold", "middle", "full"]
)
def test_masks(on, lead, dtype):
    mask = on.randn(*lead, 48, 48, dtype=torch.float32)
    compare(*on.randn(3, 2, 3, 4, 48, 64), mask > 0 if dtype == torch.bool else mask.to(dtype))


def test_output_has_the_layout_of_the_query(on):
    q = on.randn(2, 4, 40, 64)
    assert ours(q, q, q).is_contiguous()
    assert ours(q, q[:, :2], q[:, :2], enable_gqa=True).is_contiguous()
    assert ours(*[q.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


def test_autocast(on):
    q = on.randn(2, 4, 40, 64, dtype=torch.float32)
    with torch.autocast(on.device, torch.bfloat16):
        out = ours(q, q.half(), q)
    assert torch.equal(out, ours(q.bfloat16(), q.half().bfloat16(), q.bfloat16()))


def test_wide_floats_go_to_pytorch(on_device):
    for dtype in (torch.float64, torch.float32)[: 1 + (on_device.device == "cuda")]:
        q = on_device.randn(2, 4, 40, 64, dtype=dtype)
        out = ours(q, q[:, :2], q[:, :2], is_causal=True, enable_gqa=True)
        keys = q[:, :2].repeat_interleave(2, 1)
        assert torch.equal(out, pytorchs(q, keys, keys, is_causal=True))
    assert not on_device.kernels


def test_compiles(on_device):
    torch.compiler.reset()
    fast = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    q, (k, v) = on_device.randn(2, 3, 30, 64), on_device.randn(2, 2, 3, 50, 64)
    compare(q, k, v, function=fast, is_causal=True)
    compare(q, k[:1], v[:1], on_device.randn(3, 30, 50), function=fast)
    compare(
        *on_device.randn(3, 2, 3, 200, 64), on_device.randn(200, 200).tril() != 0, function=fast
    )


@pytest.mark.parametrize(
    ("keys", "mask", "message"),
    [
        ((2, 2, 6, 16), None, "enable_gqa=True"),
        ((3, 4, 6, 16), None, r"must broadcast.*\(2, 4, 5, 16\).*\(3, 4, 6, 16\)"),
        ((16,), None, r"must be \(..., seqlen, dim\)"),
        ((2, 4, 6, 16), torch.zeros(5, 5), r"attn_mask has shape \(5, 5\).*\(2, 4, 5, 6\)"),
    ],
)
def test_bad_shapes(keys, mask, message):
    with flash_attn.record_kernels() as kernels, pytest.raises(RuntimeError, match=message):
        ours(torch.zeros(2, 4, 5, 16), torch.zeros(keys), torch.zeros(keys), mask)
    assert not kernels


def test_nested_tensors_go_to_pytorch():
    x = torch.nested.nested_tensor([torch.randn(3, 2, 16)] * 2, layout=torch.jagged).transpose(1, 2)
    assert torch.equal(ours(x, x, x).values(), pytorchs(x, x, x).values())


@pytest.mark.parametrize("replaces_pytorchs", [False, True])
@pytest.mark.parametrize("corner", ["upper_left", "lower_right"])
def test_a_causal_bias_means_its_mask(on_device, corner, replaces_pytorchs, monkeypatch):
    if replaces_pytorchs:
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    q, k = on_device.randn(1, 2, 16, 64), on_device.randn(1, 2, 48, 64)
    keep = torch.ones(16, 48, device=q.device).tril(0 if corner == "upper_left" else 32).bool()
    out = ours(q, k, k, getattr(bias, f"causal_{corner}")(16, 48))
    assert_close(out, pytorchs(q.double(), k.double(), k.double(), keep))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options)
        return 2 * result if function is pytorchs else result


def tangent(function, q):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.jvp(lambda q: function(q, q, q), (q,), (q,))[1]


def dual(function, q):
    with sdpa_kernel(SDPBackend.MATH), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, q), q, q)).tangent


UNSERVED = {
    "wide heads": lambda f, q: f(*[q.repeat(1, 1, 1, 10)] * 3),
    "wide values": lambda f, q: f(q, q, q.repeat(1, 1, 1, 10)),
    "all dropped": lambda f, q: f(q.cpu(), q.cpu(), q.cpu(), dropout_p=1.0),
    "a subclass": lambda f, q: f(q, q, q.as_subclass(Doubling)).as_subclass(torch.Tensor),
    "per-sample gradients": lambda f, q: torch.vmap(torch.func.grad(lambda q: f(q, q, q).sum()))(q),
    "jvp": tangent,
    "dual tensors": dual,
}


@pytest.mark.parametrize("call", UNSERVED.values(), ids=UNSERVED)
def test_pytorch_gets_what_we_do_not_serve(on_device, call):
    q = on_device.randn(2, 2, 20, 64)
    torch.testing.assert_close(call(ours, q), call(pytorchs, q))
    assert not on_device.kernels


@pytest.mark.leaves_hopper
@pytest.mark.parametrize(("tokens", "launches"), [(49, 1), (200, 5)])
def test_a_mask_for_each_window_is_expanded_only_while_that_is_cheap(on, tokens, launches):
    q, k, v = on.randn(3, 5, 2, 1, tokens, 32)
    compare(q, k, v, on.randn(2, 1, tokens, tokens))
    assert [kernel.direction for kernel in on.kernels].count("forward") == launches


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("keys", [40, 90], ids=["square", "cut keys"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("rows_first", [False, True])
def test_a_repeated_training_call_follows_its_tensors(on, rows_first, masked, keys):
    def randn(rows, offset):
        x = on.randn(2 * 3 * rows * 64 + offset)[offset:]
        return x.view(2, rows, 3, 64).transpose(1, 2) if rows_first else x.view(2, 3, rows, 64)

    for offset in (0, 0, 0, 0, 0, 1, 0):  # the kernels cannot address one
        mask = [on.randn(2, 1, 40, keys) > -1] if masked else []
        qkv = randn(40, offset), randn(keys, 0), randn(keys, 0)
        compare(*qkv, *mask, is_causal=not masked, scale=0.2)


@pytest.mark.leaves_hopper
def test_a_repeated_call_drops_what_the_first_did_after_the_same_seed(on):
    *qkv, dout = (x.transpose(1, 2) for x in on.randn(4, 2, 40, 3, 64))
    qkv = [x.requires_grad_() for x in qkv]

    def step(seed):
        torch.manual_seed(seed)
        out = ours(*qkv, dropout_p=0.3)
        return out, *torch.autograd.grad(out, qkv, dout)

    first = step(0)
    for seed in (1, 2, 3, 4):
        assert not torch.equal(step(seed)[0], first[0])
    for name, got, wanted in zip(("out", "q", "k", "v"), step(0), first, strict=True):
        assert_gradient_close(got, wanted.double(), name)


@pytest.mark.leaves_hopper
@pytest.mark.parametrize("layout", ["heads first", "rows first", "grouped"])
def test_a_repeated_call_follows_its_tensors(on, layout):
    for keys in (50, 50, 51, 51, 200):
        q, (k, v) = on.randn(2, 4, 30, 64), on.randn(2, 2, 4, keys, 64)
        if layout == "rows first":
            q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        elif layout == "grouped":
            q, k, v = q[:, :, :1], k[:, :2], v[:, :2]
        mask = {"attn_mask": on.randn(2, 1, 1, keys) > 0}
        for options in ({}, {"scale": 0.05}, {"is_causal": True}, mask):
            wanted = pytorchs(q.double(), k.double(), v.double(), enable_gqa=True, **options)
            assert_close(ours(q, k, v, enable_gqa=True, **options), wanted)
