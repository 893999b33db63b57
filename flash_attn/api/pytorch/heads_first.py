"""Attention over tensors in PyTorch's layout, (..., heads, seqlen, dim), with its meaning."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flash_attn.core.optional_tensors import check_broadcast
from flash_attn.core.request import Request
from flash_attn.dispatch.attend import attend
from flash_attn.dispatch.dtensor import is_dtensor
from flash_attn_dist.errors import Problem


def attend_heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    first_call: Callable[[Request], Tensor | None] | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` on our kernels. A contiguous query has a contiguous result.

    `first_call` is offered the request, unless that broadcasts. It returns the result or None.
    """
    is_usual = _have_common_axes(query, key, value, enable_gqa)
    q, k, v = (query, key, value) if is_usual else _with_common_axes(query, key, value, enable_gqa)
    axes = max(query.dim(), key.dim(), value.dim())
    if mask is not None:
        scores = (*q.shape[:-1], k.shape[-2])[-axes:]
        check_broadcast("attn_mask", mask.shape, "(..., heads, seqlen_q, seqlen_k)", scores)
    if is_usual:
        request = _request(q, k, v, mask, dropout_p, is_causal, scale)
        if first_call and (out := first_call(request)) is not None:
            return out
        out = _attend(request)
    else:
        mask = None if mask is None else mask[(None,) * (q.dim() - mask.dim())]
        out = _over_leading_axes(q, k, v, mask, dropout_p, is_causal, scale)
    shape = (*q.shape[:-1], v.shape[-1])[-axes:]
    if out.shape != shape:
        out = out.reshape(shape)
    return out.contiguous() if query.is_contiguous() else out  # callers `view` either layout


def _have_common_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """The usual case, in which nothing is broadcast."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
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
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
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
        # The mask is broadcast along only some of these axes, so merging them expands it. That
        # may cost as much memory as the inputs do.
        expanded = mask.expand(*q.shape[:-3], -1, -1, -1)
        if expanded.numel() > q.numel() + k.numel() + v.numel():
            masks = mask.unbind() if len(mask) > 1 else [mask[0]] * len(q)
            entries = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
            return torch.cat([_over_leading_axes(*entry, *options) for entry in entries])
        mask = expanded
    if q.dim() > 4:
        q, k, v = (tensor.flatten(0, -4) for tensor in (q, k, v))
        mask = None if mask is None else mask.flatten(0, -4)
    return _attend(_request(q, k, v, mask, *options))


def _attend(request: Request) -> Tensor:
    """The output reshapes to (batch, heads, seqlen_q, value_dim)."""
    return attend(request, False)[0].transpose(1, 2)


def _request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Request:
    """From four axes."""
    if mask is None and q.is_contiguous() and _heads_are_sequences(q, k, v):
        # The output is then contiguous as it is written.
        q, k, v = (tensor.flatten(0, 1).unsqueeze(1) for tensor in (q, k, v))
    right = -1
    if is_causal:
        queries = q.shape[2]
        if k.shape[2] > queries:  # no query sees the later keys
            k, v = k[:, :, :queries], v[:, :, :queries]
            mask = mask if mask is None or not mask.ndim else mask[..., :queries]
        right = queries - k.shape[2]
    request = Request(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, -1, right)
    request.dropout, request.bias = dropout_p, mask
    return request


def _heads_are_sequences(q: Tensor, k: Tensor, v: Tensor) -> bool:
    contiguous = k.is_contiguous() and v.is_contiguous()
    return contiguous and q.shape[1] == k.shape[1] and q.shape[2] > 1 and not is_dtensor(q)
