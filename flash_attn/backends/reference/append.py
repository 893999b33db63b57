"""Writes new rows into the cache, and applies the rotary embedding (RoPE)."""

from dataclasses import replace

import torch
from torch import Tensor

from flash_attn.backends.layout import indexable
from flash_attn.backends.reference.sequences import (
    PagedSpan,
    Span,
    key_rooms,
    new_spans,
    spans,
)
from flash_attn.core.request import Request, Sizes
from flash_attn.core.rotation import rotate


def append(request: Request, sizes: Sizes) -> Request:
    """Update the cache in place. Returns the request with its queries rotated."""
    assert request.k_new is not None and request.v_new is not None and request.seqused_k is not None
    q = request.q if request.rotary_cos is None else request.q.clone()
    queries = spans(request.cu_seqlens_q, sizes.batch, sizes.q_rows)
    news, starts = new_spans(request, sizes), request.seqused_k.tolist()
    firsts = starts if request.rotary_positions is None else request.rotary_positions.tolist()
    for index, room in enumerate(key_rooms(request, sizes)):
        k, v = (news[index].of(tensor)[0] for tensor in (request.k_new, request.v_new))
        if request.rotary_cos is not None:
            k = _rotated(request, k, firsts[index], moving=True)
            rows = queries[index].of(q)[0]
            rows.copy_(_rotated(request, rows, firsts[index], request.rotary_moves_queries))
        if request.k.dtype is not k.dtype:
            k = _quantized(k, request.k_descale, sizes, index)
            v = _quantized(v, request.v_descale, sizes, index)
        if request.k.numel() and starts[index] >= 0:
            _write(indexable(request.k), room, starts[index], indexable(k))
            _write(indexable(request.v), room, starts[index], indexable(v))
    return replace(request, q=q)


def _rotated(request: Request, rows: Tensor, first: int, moving: bool) -> Tensor:
    assert request.rotary_cos is not None and request.rotary_sin is not None
    positions = first + torch.arange(len(rows), device=rows.device) * moving
    return rotate(
        rows, request.rotary_cos, request.rotary_sin, positions, request.rotary_interleaved
    )


def _quantized(rows: Tensor, descale: Tensor | None, sizes: Sizes, sequence: int) -> Tensor:
    rows, fp8 = rows.float(), torch.finfo(torch.float8_e4m3fn)
    if descale is not None:
        rows = rows / descale.expand(sizes.batch, sizes.kv_heads)[sequence, :, None]
    return rows.clamp(fp8.min, fp8.max).to(torch.float8_e4m3fn)


def _write(cache: Tensor, room: Span | PagedSpan, start: int, rows: Tensor) -> None:
    """Only the rows that lie in the room, and on a page that exists."""
    places = start + torch.arange(len(rows), device=rows.device)
    fits = places < len(room.rows)
    places, rows = places[fits], rows[fits]
    if isinstance(room, Span):
        room.of(cache)[0, places] = rows
        return
    pages = room.pages[places // cache.shape[1]]
    exists = (pages >= 0) & (pages < len(cache))
    cache[pages[exists], places[exists] % cache.shape[1]] = rows[exists]
