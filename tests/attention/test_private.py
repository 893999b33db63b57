"""The single passes and `flash_attn_2_cuda`, against the public functions."""

import pytest
import torch

import flash_attn_2_cuda as extension
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_forward,
)
from tests.attention.definition import (
    assert_gradient_close,
    assert_same_forward,
    attention,
    packed_attention,
)
from tests.attention.modes import deterministic_algorithms

MASK = {"causal": False, "window_size": (30, 5), "softcap": 9.0, "deterministic": True}


def public_results(function, qkv, dout, *arguments, **options):
    torch.manual_seed(5)
    leaves = [tensor.clone().requires_grad_() for tensor in qkv]
    results = function(*leaves, *arguments, 0.25, 0.2, **MASK, **options, return_attn_probs=True)
    gradients = torch.autograd.grad(results[0], leaves, dout)
    torch.manual_seed(5)
    return [*results, *gradients]


@pytest.mark.leaves_hopper
@deterministic_algorithms()  # fwd has no such argument, and must take the same kernel
def test_dense_passes(on):
    *qkv, dout, buffer = on.randn(5, 2, 70, 2, 64)
    slopes = torch.rand(2, device=on.device)
    wanted = public_results(flash_attn_func, qkv, dout, alibi_slopes=slopes)
    options = slopes, 0.25, 0.2, False, 30, 5, 9.0
    out, lse, weights, state = extension.fwd(*qkv, buffer, *options, True, None)
    *gradients, delta = extension.bwd(
        dout, *qkv, out, lse, None, None, None, *options, True, None, state
    )
    assert out is buffer and (state.shape, state.dtype) == ((2,), torch.int64)
    assert all(map(torch.equal, [out, lse, weights, *gradients], wanted))
    torch.testing.assert_close(delta, (dout.float() * out).sum(-1).mT, atol=1e-3, rtol=1e-3)


@pytest.mark.leaves_hopper
@deterministic_algorithms()
def test_packed_passes(on):
    *qkv, dout = on.randn(4, 90, 2, 64)
    cu_q, cu_k, buffers = on.ints([0, 20, 90]), on.ints([0, 50, 90]), on.randn(90, 3, 2, 64)
    wanted = public_results(flash_attn_varlen_func, qkv, dout, cu_q, cu_k, 70, 50)
    options = None, 70, 50, 0.25, 0.2, False, False, 30, 5, 9.0
    out, lse, weights, state = extension.varlen_fwd(
        *qkv, None, cu_q, cu_k, None, None, None, *options, True, None
    )
    extension.varlen_bwd(
        dout, *qkv, out, lse, *buffers.unbind(1), cu_q, cu_k, *options, True, None, state
    )
    assert all(map(torch.equal, [out, lse, weights, *buffers.unbind(1)], wanted))


def test_cache_call(on):
    (q, k, v), caches = on.randn(3, 2, 3, 2, 64), on.randn(2, 3, 50, 2, 64)
    tables, used = on.randn(2, 50, 16), on.ints([9, 30])
    places, options = (on.ints([2, 0]), on.ints([1, 4]), None), (0.2, True, 20, 0, 9.0, False, 2)
    wanted = flash_attn_with_kvcache(
        q,
        *caches.clone(),
        k,
        v,
        *tables,
        used,
        *places,
        0.2,
        True,
        (20, 0),
        9.0,
        False,
        None,
        2,
        True,
    )
    got = extension.fwd_kvcache(q, *caches, k, v, used, *tables, *places, None, None, *options)
    assert all(map(torch.equal, got, wanted))


def test_used_lengths_and_left_pads_of_packed_keys(on):
    q, k, v = on.randn(3, 300, 2, 64)
    cu, limits = on.ints([0, 100, 300]), {"seqused_k": on.ints([60, 190])}
    got = _flash_attn_varlen_forward(
        q, k, v, cu, cu, 200, 200, 0, None, False, leftpad_k=on.ints([7, 0]), **limits
    )
    rows, keys = [slice(100), slice(100, 300)], [slice(7, 60), slice(100, 290)]
    assert_same_forward(got, packed_attention(q, k, v, rows, keys))


@pytest.mark.sanitize
def test_backward_of_one_block_takes_the_merged_results(on):
    q, k, v, dout = (on.randn(1, 200, 2, 128).requires_grad_() for _ in range(4))
    options = 0, None, False, -1, -1, 0.0, None
    out, lse, _, _ = _flash_attn_forward(q, k, v, *options, False)
    dq, (dk, dv) = on.randn(2, *q.shape), on.randn(2, *k.shape)
    for part, keys in zip(dq, (slice(70), slice(70, 200)), strict=True):
        block, into = (k[:, keys], v[:, keys]), (part, dk[:, keys], dv[:, keys])
        _flash_attn_backward(dout, q, *block, out, lse.mT.contiguous().mT, *into, *options, False)
    wanted = torch.autograd.grad(attention(q, k, v)[0], (q, k, v), dout.double())
    for got, exact in zip((dq.sum(0), dk, dv), wanted, strict=True):
        assert_gradient_close(got, exact)
