"""Translations of arguments that several interfaces share."""

from collections.abc import Sequence
from numbers import Integral
from operator import index

import torch
from torch import Tensor

from flash_attn.core.block_mask import PreparedMask
from flash_attn.core.optional_tensors import SCORE_AXES, check_broadcast, tensor_field
from flash_attn.core.request import Request
from flash_attn_dist.errors import Problem


def window(causal: bool, window_size: Sequence[int]) -> tuple[int, int]:
    """How far a query sees to its left and to its right."""
    try:
        left, right = window_size
        return index(left), 0 if causal else index(right)
    except (TypeError, ValueError):
        raise Problem(
            f"window_size must be two integers (left, right), not {window_size!r}",
            fix="use -1 for a side that is unbounded",
        ) from None


def set_sequences(
    request: Request,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
) -> None:
    """Say where the request's packed sequences lie."""
    request.cu_seqlens_q, request.cu_seqlens_k = cu_seqlens_q, cu_seqlens_k
    request.max_seqlen_q = max_seqlen_q if type(max_seqlen_q) is int else _length_hint(max_seqlen_q)
    request.max_seqlen_k = max_seqlen_k if type(max_seqlen_k) is int else _length_hint(max_seqlen_k)


def set_masks(request: Request, attn_bias: Tensor | None, block_mask: PreparedMask | None) -> None:
    """Give a dense request its bias and its block mask."""
    request.bias = attn_bias
    if block_mask is None:
        return
    if not isinstance(block_mask, PreparedMask):
        raise Problem(
            f"block_mask must come from prepare_mask, but is a {type(block_mask).__name__}",
            fix="call flash_attn.prepare_mask(mask) once, and pass its result to every layer",
        )
    q, k = tensor_field(request, "q"), tensor_field(request, "k")
    if q.dim() == k.dim() == 4:  # else the checks name that fault
        full = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
        check_broadcast("block_mask", block_mask.shape, SCORE_AXES, full)
    request.mask_by_query, request.mask_by_key = block_mask.by_query, block_mask.by_key
    request.mask_runs, request.mask_bitmaps = block_mask.runs, block_mask.bitmaps


def _length_hint(max_seqlen: int | Tensor | None) -> int:
    """No result depends on the longest length, so one in a tensor is not worth waiting for."""
    return 0 if max_seqlen is None or isinstance(max_seqlen, Tensor) else max_seqlen


def cache_lengths(
    cache_seqlens: int | Tensor | None, q: Tensor, cu_seqlens_q: Tensor | None = None
) -> Tensor | None:
    """One length for each sequence, also where the caller gave one for all."""
    if type(cache_seqlens) is Tensor and cache_seqlens.ndim:  # the usual case, tested quickly
        return cache_seqlens
    if not isinstance(cache_seqlens, (int, torch.SymInt, Tensor, Integral)):
        return cache_seqlens
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens if cache_seqlens.dim() else cache_seqlens.expand(batch)
    return torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
