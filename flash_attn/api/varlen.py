"""Attention over sequences of different lengths, packed along one axis."""

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from flash_attn.api.plain_training import train
from flash_attn.api.results import WithProbs, training_result
from flash_attn.core.arguments import set_sequences, window
from flash_attn.core.indices import set_indices
from flash_attn.core.request import Request
from flash_attn.core.stacking import stacked_kv, stacked_qkv


# fmt: off
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., block_table: Tensor | None = ..., *,
    s_aux: Tensor | None = ..., k_descale: Tensor | None = ..., v_descale: Tensor | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[True] = ..., block_table: Tensor | None = ..., *,
    s_aux: Tensor | None = ..., k_descale: Tensor | None = ..., v_descale: Tensor | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor, max_seqlen_k: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: bool = ..., block_table: Tensor | None = ..., *, s_aux: Tensor | None = ...,
    k_descale: Tensor | None = ..., v_descale: Tensor | None = ...,
    indices: Tensor | None = ..., index_block: Sequence[int] = ..., qv: Tensor | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    indices: Tensor | None = None,
    index_block: Sequence[int] = (1, 1),
    qv: Tensor | None = None,
) -> Tensor | WithProbs:
    """`flash_attn_func` over packed sequences. Rows outside every sequence give zeros.

    Args:
        q: (total_q, heads, dim).
        k: (total_k, kv_heads, dim), or (pages, page_size, kv_heads, dim) with `block_table`.
        v: laid out as k.
        cu_seqlens_q: (batch + 1) offsets at which the sequences start, and the last one ends.
            A buffer of fixed size may go on with zeros or -1.
        cu_seqlens_k: the same for k and v.
        max_seqlen_q: the longest length, or an upper bound. It only tunes the launch.
        max_seqlen_k: the same for k and v.
        block_table: (batch, pages_per_sequence) page numbers; forward only.
        k_descale: restores an FP8 k, as in `flash_attn_with_kvcache`.
        v_descale: the same for v.
        indices: (total_q, 1 or kv_heads, n). Entries count from the start of their own sequence.
        index_block: (1, keys).
        qv: (total_q, heads, value_dim).

    Returns:
        out, (total_q, heads, value_dim). The LSE is fp32, (heads, total_q).
    """
    left, right = window(causal, window_size)
    is_plain = alibi_slopes is s_aux is block_table is indices is qv is None
    if is_plain and k_descale is v_descale is None and not return_attn_probs:
        options = softmax_scale, left, right, softcap, dropout_p, deterministic
        longest = max_seqlen_q, max_seqlen_k
        if (out := train(q, k, v, options + longest, cu_seqlens_q, cu_seqlens_k)) is not None:
            return out
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_sequences(request, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    request.page_table, request.k_descale, request.v_descale = block_table, k_descale, v_descale
    request.qv = qv
    if indices is not None:
        set_indices(request, indices, index_block)
    return training_result(request, return_attn_probs)


# fmt: off
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., *, s_aux: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[True] = ..., *, s_aux: Tensor | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Sequence[int] = ..., softcap: float = ...,
    alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ..., *,
    s_aux: Tensor | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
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
) -> Tensor | WithProbs:
    """`flash_attn_varlen_func` with kv as (total_k, 2, kv_heads, dim). Nothing is copied."""
    (q, k, v), stacking = stacked_kv(q, kv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_sequences(request, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return training_result(request, return_attn_probs, stacking)


# fmt: off
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., *, s_aux: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[True] = ..., *, s_aux: Tensor | None = ...,
) -> WithProbs: ...
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, dropout_p: float = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Sequence[int] = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: bool = ..., *, s_aux: Tensor | None = ...,
) -> Tensor | WithProbs: ...
# fmt: on
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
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
) -> Tensor | WithProbs:
    """`flash_attn_varlen_func` with qkv as (total, 3, heads, dim). Nothing is copied."""
    (q, k, v), stacking = stacked_qkv(qkv)
    left, right = window(causal, window_size)
    request = Request(
        q, k, v, softmax_scale, left, right, softcap, alibi_slopes, s_aux, dropout_p, deterministic
    )
    set_sequences(request, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return training_result(request, return_attn_probs, stacking)
