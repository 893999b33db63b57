"""Attention over batches of equally long sequences."""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from flash_attn.api.plain_training import train
from flash_attn.api.results import WithProbs, training_result
from flash_attn.core.arguments import set_masks, window
from flash_attn.core.block_mask import PreparedMask
from flash_attn.core.indices import set_indices
from flash_attn.core.request import Request
from flash_attn.core.stacking import stacked_kv, stacked_qkv


# fmt: off
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., *, s_aux: Tensor | None = ...,
    attn_bias: Tensor | None = ..., block_mask: PreparedMask | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[True] = ..., *, s_aux: Tensor | None = ...,
    attn_bias: Tensor | None = ..., block_mask: PreparedMask | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ..., *,
    s_aux: Tensor | None = ..., attn_bias: Tensor | None = ...,
    block_mask: PreparedMask | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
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
    attn_bias: Tensor | None = None,
    block_mask: PreparedMask | None = None,
    indices: Tensor | None = None,
    index_block: Sequence[int] = (1, 1),
    qv: Tensor | None = None,
) -> Tensor | WithProbs:
    """Exact attention, softmax(q k^T * softmax_scale) v, in memory linear in the lengths.

    Args:
        q: (batch, seqlen_q, heads, dim), with any strides.
        k: (batch, seqlen_k, kv_heads, dim). `heads` must be a multiple of `kv_heads`.
        v: (batch, seqlen_k, kv_heads, value_dim).
        dropout_p: the share of weights to drop; pass 0 when evaluating.
        softmax_scale: by default 1 / sqrt(dim), or 1 / sqrt(dim + value_dim) with `qv`.
        causal: hide later keys. The mask is aligned at the bottom right.
        window_size: how many keys a query sees to its (left, right); -1 is unbounded.
        softcap: if positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: (heads) or (batch, heads); slope * distance is taken from each score.
        deterministic: make the gradients bit-equal between runs, as the output always is, and give
            each sequence's output the same bits in any batch.
        return_attn_probs: return (out, lse, S_dmask) instead of out.
        s_aux: (heads) sinks: one more logit in each row's softmax.
        attn_bias: broadcasts to (batch, heads, seqlen_q, seqlen_k). Floats are added to the scaled
            and capped scores, and get a gradient. With bool, True keeps.
        block_mask: from `prepare_mask`. Hidden blocks are skipped.
        indices: int32 or int64, (batch, blocks of queries, 1 or kv_heads, n): a block of queries
            sees only the blocks of keys that its row names. An entry that is negative or past the
            end names nothing.
        index_block: how many (queries, keys) such blocks have: 1, 64 or 128, and a power of two
            up to 128.
        qv: (batch, seqlen_q, heads, value_dim). qv v^T is added to q k^T, as in latent attention.

    Returns:
        out, (batch, seqlen_q, heads, value_dim). The LSE is fp32, (batch, heads, seqlen_q).
    """
    left, right = window(causal, window_size)
    is_plain = alibi_slopes is s_aux is attn_bias is indices is qv is None
    if is_plain and block_mask is None and not return_attn_probs:
        options = softmax_scale, left, right, softcap, dropout_p, deterministic
        if (out := train(q, k, v, options)) is not None:
            return out
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_masks(request, attn_bias, block_mask)
    request.qv = qv
    if indices is not None:
        set_indices(request, indices, index_block)
    return training_result(request, return_attn_probs)


# fmt: off
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., *, s_aux: Tensor | None = ...,
    attn_bias: Tensor | None = ..., block_mask: PreparedMask | None = ...,
) -> Tensor: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[True] = ..., *, s_aux: Tensor | None = ...,
    attn_bias: Tensor | None = ..., block_mask: PreparedMask | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ..., *,
    s_aux: Tensor | None = ..., attn_bias: Tensor | None = ...,
    block_mask: PreparedMask | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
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
    attn_bias: Tensor | None = None,
    block_mask: PreparedMask | None = None,
) -> Tensor | WithProbs:
    """`flash_attn_func` with kv as (batch, seqlen_k, 2, kv_heads, dim). Nothing is copied."""
    (q, k, v), stacking = stacked_kv(q, kv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_masks(request, attn_bias, block_mask)
    return training_result(request, return_attn_probs, stacking)


# fmt: off
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Sequence[int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: Literal[False] = ..., *,
    s_aux: Tensor | None = ..., attn_bias: Tensor | None = ...,
    block_mask: PreparedMask | None = ...,
) -> Tensor: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Sequence[int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: Literal[True] = ..., *,
    s_aux: Tensor | None = ..., attn_bias: Tensor | None = ...,
    block_mask: PreparedMask | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Sequence[int] = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: bool = ..., *, s_aux: Tensor | None = ...,
    attn_bias: Tensor | None = ..., block_mask: PreparedMask | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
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
    attn_bias: Tensor | None = None,
    block_mask: PreparedMask | None = None,
) -> Tensor | WithProbs:
    """`flash_attn_func` with qkv as (batch, seqlen, 3, heads, dim). Nothing is copied."""
    (q, k, v), stacking = stacked_qkv(qkv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_masks(request, attn_bias, block_mask)
    return training_result(request, return_attn_probs, stacking)
