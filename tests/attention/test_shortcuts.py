"""Repeated calls in PyTorch's layout, which go to the mock library without a request."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_attn
from flash_attn import scaled_dot_product_attention
from flash_attn.backends import selection
from flash_attn.core.request import Request
from tests.attention.test_native_calls import ints, library, mock, randn  # noqa: F401


@contextmanager
def no_requests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Request, "__init__", None)
        yield


def repeat(step):
    """Both passes are known from their second time on."""
    for scope in (nullcontext, no_requests, no_requests):
        with scope():
            step()


@pytest.mark.parametrize("masked", [False, True])
def test_inference(mock, masked):  # noqa: F811
    def call():
        q, (k, v) = randn(2, 1, 4, 16).transpose(1, 2), randn(2, 2, 2, 7, 16)
        mask = randn(2, 1, 1, 7) > 0 if masked else None
        out = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        assert out.shape == q.shape
        rows_first = {"k": k.transpose(1, 2), "v": v.transpose(1, 2)}
        mock.saw(**rows_first, **{"q.data": q.data_ptr(), "out.data": out.data_ptr()})
        mock.saw(**{"bias.data": mask.data_ptr() if masked else 0})

    repeat(call)


def other_layout(x):
    if x.ndim != 4:
        return x
    return x.mT.contiguous().mT if x.is_contiguous() else x.contiguous()


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)


CHANGES = {
    "dout": {"relayout": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)},
    "expanded dout": {"relayout": lambda x: x[:1].expand_as(x)},
    "unaligned dout": {"relayout": shifted},
    "unaligned q": {"move": shifted},
    "saved tensors": {"hook": other_layout},
    "create_graph": {"create_graph": True},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("kind", ["rows first", "heads first", "masked", "dropout"])
def test_training(mock, kind, change):  # noqa: F811
    """The mock's out is q, and its gradients are dout, k and v."""

    def step(relayout=lambda x: x, move=lambda x: x, hook=lambda x: x, create_graph=False):
        q, k, v, dout = randn(4, 2, 5, 3, 16).transpose(2, 3)
        if kind == "heads first":
            q, k, v = (x.contiguous() for x in (q, k, v))
        qkv, dout = [x.requires_grad_() for x in (move(q), k, v)], relayout(dout.contiguous())
        mask = randn(2, 1, 1, 5) > 0 if kind == "masked" else None
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, hook):
            out = scaled_dot_product_attention(*qkv, mask, 0.5 * (kind == "dropout"))
        assert torch.equal(out, q) and out.is_contiguous() == q.is_contiguous()
        gradients = torch.autograd.grad(out, qkv, dout, create_graph=create_graph)
        assert all(map(torch.equal, gradients, (dout, k, v)))
        assert gradients[0].requires_grad == create_graph
        mock.saw(dropout=0.5 * (kind == "dropout"))

    repeat(step)
    for _ in range(3):
        step(**change)
    repeat(step)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("packed", [False, True])
def test_plain_training_of_the_main_interface(mock, packed, dropout):  # noqa: F811
    def step():
        qkv = [randn(*(() if packed else (2,)), 7, 2, 16).requires_grad_() for _ in "qkv"]
        offsets = {"cu_seqlens_q": ints(0, 3, 7), "cu_seqlens_k": ints(0, 2, 7)} if packed else {}
        call = flash_attn.flash_attn_varlen_func if packed else flash_attn.flash_attn_func
        longest = (4, 5) if packed else ()
        out = call(*qkv, *offsets.values(), *longest, dropout, 0.5, True, (3, -1), 9.0, None, True)
        given = dict(zip("qkv", qkv, strict=True)) | offsets | {"out": out, "dropout": dropout}
        given |= {"scale": 0.5, "window_left": 3, "window_right": 0, "softcap": 9.0}
        given |= {"max_q": 4, "max_k": 5} if packed else {}
        mock.saw(**given, invariant=1)
        dq, dk, dv = torch.autograd.grad(out, qkv, dout := randn(*out.shape))
        mock.saw(**given, dout=dout, dq=dq, dk=dk, dv=dv, deterministic=1)

    repeat(step)


def test_a_cache_with_learnt_rows_is_still_guarded(mock):  # noqa: F811
    q, cache = randn(1, 4, 2, 16).requires_grad_(), randn(1, 4, 2, 16)

    def step():
        out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, cache, cache)))
        out.backward(torch.ones_like(out))

    repeat(step)
    flash_attn.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=0)
    with pytest.raises(RuntimeError, match="gradient"):
        step()


@pytest.fixture
def ours():
    transformers = pytest.importorskip("transformers")
    name = flash_attn.register_with_transformers()
    layer = transformers.AttentionInterface()[name]
    return SimpleNamespace(
        mask=transformers.AttentionMaskInterface()[name],
        layer=lambda *call, **options: layer(torch.nn.Module(), *call, **options)[0],
    )


def test_each_step_of_transformers_has_its_own_lengths(mock, ours):  # noqa: F811
    def step():
        for padding, softcap in [([0, 1, 1], 0.0), ([0, 0, 1], 5.0), ([1, 1, 1], 0.0)]:
            padding = torch.tensor([padding, [1, 1, 1]])
            mask = ours.mask(
                batch_size=2, q_length=1, kv_length=3, q_offset=2, attention_mask=padding
            )
            q, (k, v) = randn(2, 4, 1, 16), randn(2, 2, 2, 3, 16)
            out = ours.layer(q, k, v, mask, position_ids=padding, softcap=softcap)
            mock.saw(k=k.transpose(1, 2), v=v.transpose(1, 2), out=out, softcap=softcap)
            mock.saw(leftpad_k=0 if padding.all() else mask.leftpad, window_right=0)

    repeat(step)


def test_a_packed_step_of_transformers(mock, ours):  # noqa: F811
    def step():
        qkv = [x.requires_grad_() for x in randn(3, 2, 5, 3, 16).transpose(2, 3)]
        offsets = {"cu_seq_lens_q": ints(0, 2, 5, 10), "cu_seq_lens_k": ints(0, 2, 5, 10)}
        out = ours.layer(*qkv, None, **offsets)
        assert out.shape == (2, 5, 3, 16) and out.is_contiguous()
        dq, _, _ = torch.autograd.grad(out, qkv, dout := torch.ones_like(out))
        mock.saw(cu_seqlens_q=offsets["cu_seq_lens_q"], cu_seqlens_k=offsets["cu_seq_lens_k"])
        mock.saw(dq=dq.transpose(1, 2).view(10, 3, 16), dout=dout.flatten(0, 1))

    repeat(step)


@pytest.mark.parametrize("rows", [3, 5], ids=["as many rows as heads", "more"])
@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize("route", ["sdpa", "transformers"])
def test_checkpointing_saves_the_same_whether_a_call_is_known(mock, ours, route, forgets, rows):  # noqa: F811
    def layer(*qkv):
        if route == "sdpa":
            return scaled_dot_product_attention(*qkv)
        return ours.layer(*qkv, None).transpose(1, 2)

    for _ in range(3):
        *qkv, dout = randn(4, 2, rows, 3, 16).transpose(2, 3)
        qkv = [x.requires_grad_() for x in qkv]
        out = checkpoint(layer, *qkv, use_reentrant=False)
        if forgets:
            selection.reset()
        assert all(map(torch.equal, torch.autograd.grad(out, qkv, dout), (dout, *qkv[1:])))
