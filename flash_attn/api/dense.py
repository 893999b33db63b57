"""Attention over batches of equally long sequences."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flash_attn.api.results import training_result
from flash_attn.core.arguments import window
from flash_attn.core.packing import packed_kv, packed_qkv
from flash_attn.core.request import Request


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Exact attention, softmax(q k^T * softmax_scale) v, in memory linear in the lengths.

    Args:
        q: (batch, seqlen_q, heads, dim), with any strides.
        k: (batch, seqlen_k, kv_heads, dim). `heads` must be a multiple of `kv_heads`.
        v: (batch, seqlen_k, kv_heads, value_dim).
        dropout_p: the share of weights to drop; pass 0 when evaluating.
        softmax_scale: by default 1 / sqrt(dim).
        causal: hide later keys. The mask is aligned at the bottom right.
        window_size: how many keys a query sees to its (left, right); -1 is unbounded.
        softcap: if positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: (heads) or (batch, heads); slope * distance is taken from each score.
        deterministic: make the gradients bit-equal between runs, as the output always is.
        return_attn_probs: return (out, lse, S_dmask) instead of out.
        s_aux: (heads) sinks: one more logit in each row's softmax.

    Returns:
        out, (batch, seqlen_q, heads, value_dim). The LSE is fp32, (batch, heads, seqlen_q).
    """
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    return training_result(request, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with kv as (batch, seqlen_k, 2, kv_heads, dim). Nothing is copied."""
    (q, k, v), packing = packed_kv(q, kv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    return training_result(request, return_attn_probs, packing)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with qkv as (batch, seqlen, 3, heads, dim). Nothing is copied."""
    (q, k, v), packing = packed_qkv(qkv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    return training_result(request, return_attn_probs, packing)
