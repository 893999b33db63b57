"""`flash_attn_2_cuda`: the positional functions of FlashAttention-2's compiled module."""

import torch
from torch import Tensor

from flash_attn.api import private
from flash_attn.api.kvcache import flash_attn_with_kvcache
from flash_attn.dispatch.passes import deliver, gradient_buffers
from flash_attn_dist.errors import Problem

_Four = tuple[Tensor, Tensor, Tensor, Tensor]

# These long lists are given by position, so they stay in rows.
# fmt: off


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi: Tensor | None,
    p: float, scale: float, causal: bool, wl: int, wr: int, softcap: float,
    return_softmax: bool, gen: torch.Generator | None,
) -> _Four:
    """Returns (out, lse, S_dmask, rng_state)."""
    _refuse_generator(gen)
    results = private._flash_attn_forward(
        q, k, v, p, scale, causal, wl, wr, softcap, alibi, return_softmax
    )
    return deliver(results[0], out), *results[1:]


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_q: Tensor, cu_k: Tensor,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None,
    alibi: Tensor | None, max_q: int, max_k: int, p: float, scale: float, zero_tensors: bool,
    causal: bool, wl: int, wr: int, softcap: float, return_softmax: bool,
    gen: torch.Generator | None, num_splits: int = 0,
) -> _Four:
    """Returns (out, lse, S_dmask, rng_state)."""
    _refuse_generator(gen)
    results = private._flash_attn_varlen_forward(
        q, k, v, cu_q, cu_k, max_q, max_k, p, scale, causal, wl, wr, softcap, alibi,
        return_softmax, block_table, leftpad_k, seqused_k, zero_tensors, num_splits,
    )
    return deliver(results[0], out), *results[1:]


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, alibi: Tensor | None,
    p: float, scale: float, causal: bool, wl: int, wr: int, softcap: float,
    deterministic: bool, gen: torch.Generator | None, rng_state: Tensor | None,
) -> _Four:
    """Returns (dq, dk, dv, softmax_d)."""
    _refuse_generator(gen)
    gradients = gradient_buffers((q, k, v), (dq, dk, dv))
    return *gradients, private._flash_attn_backward(
        dout, q, k, v, out, lse, *gradients,
        p, scale, causal, wl, wr, softcap, alibi, deterministic, rng_state,
    )


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_q: Tensor, cu_k: Tensor,
    alibi: Tensor | None, max_q: int, max_k: int, p: float, scale: float, zero_tensors: bool,
    causal: bool, wl: int, wr: int, softcap: float,
    deterministic: bool, gen: torch.Generator | None, rng_state: Tensor | None,
) -> _Four:
    """Returns (dq, dk, dv, softmax_d)."""
    _refuse_generator(gen)
    gradients = gradient_buffers((q, k, v), (dq, dk, dv))
    return *gradients, private._flash_attn_varlen_backward(
        dout, q, k, v, out, lse, *gradients, cu_q, cu_k, max_q, max_k,
        p, scale, causal, wl, wr, softcap, alibi, deterministic, rng_state, zero_tensors,
    )


def fwd_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None,
    seqlens: Tensor | None, cos: Tensor | None, sin: Tensor | None, batch_idx: Tensor | None,
    leftpad: Tensor | None, block_table: Tensor | None, alibi: Tensor | None, out: Tensor | None,
    scale: float, causal: bool, wl: int, wr: int, softcap: float,
    rotary_interleaved: bool, num_splits: int,
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse)."""
    result, lse = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, seqlens, batch_idx, leftpad, block_table,
        scale, causal, (wl, wr), softcap, rotary_interleaved, alibi, num_splits,
        return_softmax_lse=True,
    )
    return deliver(result, out), lse


# fmt: on


def _refuse_generator(gen: torch.Generator | None) -> None:
    if gen is not None:
        raise Problem("gen must be None", fix="seed dropout with torch.manual_seed")
