"""PyTorch's `scaled_dot_product_attention`: its signature, layout and meaning."""

import math

import torch
from torch import Tensor

from flash_attn.core.optional_tensors import check_broadcast
from flash_attn.core.request import Request
from flash_attn.dispatch.attend import attend
from flash_attn_dist.errors import Problem

# Bound now, since users may put this module's function in its place.
_torch_attention = torch.nn.functional.scaled_dot_product_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    float64, and float32 on a GPU, go to PyTorch's own function.

    Args:
        query: (..., heads, seqlen_q, dim).
        key: (..., kv_heads, seqlen_k, dim). The leading axes of all three broadcast.
        value: (..., kv_heads, seqlen_k, value_dim).
        attn_mask: broadcasts to (..., heads, seqlen_q, seqlen_k). True keeps; floats are added.
        is_causal: hide later keys. Unlike this package's other masks, it aligns at the top left.
        enable_gqa: let `heads` be a multiple of `kv_heads`.
    """
    if query.is_nested:
        raise Problem(
            "scaled_dot_product_attention takes no nested tensors",
            fix="pass their values() and offsets() to flash_attn_varlen_func",
        )
    device = query.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (_autocast(tensor, dtype) for tensor in (query, key, value))
        if attn_mask is not None and attn_mask.element_size() == 2:
            attn_mask = _autocast(attn_mask, dtype)
    if query.dtype == torch.float64 or (query.dtype == torch.float32 and device != "cpu"):
        if enable_gqa:  # torch 2.4 lacks this argument
            key, value = (_repeat_heads(tensor, query.shape[-3]) for tensor in (key, value))
        return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)

    q, k, v = _with_common_axes(query, key, value, enable_gqa)
    shape = (*q.shape[:-1], v.shape[-1])[-max(query.dim(), key.dim(), value.dim()) :]
    if attn_mask is not None:
        scores = (*shape[:-1], k.shape[-2])
        check_broadcast("attn_mask", attn_mask.shape, "(..., heads, seqlen_q, seqlen_k)", scores)
        attn_mask = attn_mask[(None,) * (q.dim() - attn_mask.dim())]
    out = _over_leading_axes(q, k, v, attn_mask, dropout_p, is_causal, scale).reshape(shape)
    return out.contiguous() if query.is_contiguous() else out  # callers `view` either layout


def attend_heads_first(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """From (batch, heads, seqlen, dim) to (batch, seqlen, heads, dim), causal at the top left."""
    right = -1
    if is_causal:
        queries = q.shape[2]
        if k.shape[2] > queries:  # no query sees the later keys
            k, v = k[:, :, :queries], v[:, :, :queries]
            bias = None if bias is None else bias[..., :queries]
        right = queries - k.shape[2]
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    request = Request(q, k, v, scale, -1, right, softcap, None, sinks, dropout_p, bias=bias)
    return attend(request, wants_lse=False)[0]


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    own = tensor.shape[-3]
    return tensor if own == heads else tensor.repeat_interleave(heads // own, -3)


def _with_common_axes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """All as (batch axes..., heads, seqlen, dim), with k and v alike in their heads."""
    given = query, key, value
    axes = max(4, *(tensor.dim() for tensor in given))
    q, k, v = (t if t.dim() == axes else t[(None,) * (axes - t.dim())] for t in given)
    counts = [tensor.shape[-3] for tensor in (q, k, v)]
    heads = counts[0] if enable_gqa else max(counts)
    if min(tensor.dim() for tensor in given) < 2:
        raise _shape_problem("query, key and value must be (..., seqlen, dim)", given)
    if not all(n in (1, heads) or (enable_gqa and n and heads % n == 0) for n in counts):
        raise _shape_problem(
            "key and value must have as many heads as query; or, with enable_gqa=True, a divisor",
            given,
        )
    if counts[1] != counts[2]:
        k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
    if counts[0] == heads and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        return q, k, v
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        raise _shape_problem("the leading axes must broadcast", given) from None
    k, v = k.expand(*batch, -1, -1, -1), v.expand(*batch, -1, -1, -1)
    return q.expand(*batch, heads, -1, -1), k, v


def _shape_problem(rule: str, given: tuple[Tensor, ...]) -> Problem:
    query, key, value = (tuple(tensor.shape) for tensor in given)
    return Problem(f"{rule}, but query is {query}, key is {key} and value is {value}")


def _over_leading_axes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """(batch, heads, seqlen_q, value_dim), with the batch axes merged into one."""
    options = dropout_p, is_causal, scale
    if mask is not None and math.prod(mask.shape[:-3]) not in (1, math.prod(q.shape[:-3])):
        # The mask is broadcast along only some of these axes, so merging them would expand it.
        masks = mask.unbind() if len(mask) > 1 else [mask[0]] * len(q)
        entries = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
        return torch.cat([_over_leading_axes(*entry, *options) for entry in entries])
    if q.dim() > 4:
        q, k, v = (tensor.flatten(0, -4) for tensor in (q, k, v))
        mask = None if mask is None else mask.flatten(0, -4)
    contiguous = all(type(t) is Tensor and t.is_contiguous() for t in (q, k, v))  # no DTensor
    if contiguous and mask is None and q.shape[1] == k.shape[1]:
        # With each head as a sequence of its own, the output is contiguous as it is written.
        q, k, v = (tensor.flatten(0, 1).unsqueeze(1) for tensor in (q, k, v))
    return attend_heads_first(q, k, v, mask, *options).transpose(1, 2)
