"""The attention function that transformers calls in every layer, and the ways to make its call."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from flash_attn.api.pytorch import choice
from flash_attn.api.pytorch.heads_first import repeat_heads
from flash_attn.api.pytorch.sdpa import autocast, is_replaced
from flash_attn.api.pytorch.shortcuts import Shortcuts, signature
from flash_attn.api.transformers import arguments, dense, indexers
from flash_attn.api.transformers.call import CAUSAL, FULL, Call
from flash_attn.api.transformers.chosen import Chosen, chosen_keys
from flash_attn.api.transformers.mask import Band, Mask
from flash_attn.core.arguments import set_sequences
from flash_attn.core.request import Request
from flash_attn.core.torch_compat import in_autocast, in_context_parallel
from flash_attn.dispatch.attend import attend
from flash_attn.dispatch.repeats import layouts
from flash_attn_dist.errors import Problem

_shortcuts = Shortcuts(heads_first_output=False)
_NO_OPTIONS = {*arguments.HARMLESS, "cu_seq_lens_q", "cu_seq_lens_k"}


def attention(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """From (batch, heads, seqlen, dim) to (batch, seqlen, heads, dim), as eager attention."""
    if in_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
    known, tensors = _repeatable(module, query, key, value, attention_mask, dropout, scaling, given)
    shortcut = _shortcuts.get(known) if known else None
    if shortcut and (out := shortcut(tensors)) is not None:
        return out, None

    if query.shape[0] < key.shape[0]:  # learnt queries that the whole batch shares
        query = query.expand(key.shape[0], -1, -1, -1)
    if attention_mask is None and (counts := given.get(arguments.LAYER_MASK)) is not None:
        attention_mask = indexers.padding_in(counts, query.shape[2])
    call = Call(module, query, key, value, attention_mask, dropout, scaling, given)
    needs_eager = arguments.need_eager_attention(module, given)
    if is_replaced() and in_context_parallel():
        return _in_ring(call, needs_eager), None
    is_served = choice.is_served(query, key, value, None, dropout)
    if needs_eager or (not is_served and call.needs_more_than_pytorch):
        return _eagerly(call)
    if not is_served:
        mask = None if call.is_plain else dense.joined(call.dense_mask(), call.bias)
        return _by_pytorch(call, mask), None
    if (chosen := chosen_keys(call)) is not None:
        return _by_indices(call, chosen), None
    offsets = call.offsets
    if not (call.is_described if offsets is None else call.has_only_band):
        return _by_dense_mask(call), None
    if offsets is None and isinstance(attention_mask, Mask) and attention_mask.keep is not None:
        return _with_padding_mask(call, attention_mask), None
    request = _by_lengths(call) if offsets is None else _packed(call, *offsets)
    if known and (out := _shortcuts.first_call(known, tensors, request)) is not None:
        return out, None
    out = _run(call, request)
    return out if offsets is None else out.unflatten(0, query.shape[:3:2]), None


def _repeatable(
    module: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    given: dict[str, Any],
) -> tuple[Hashable, tuple[Tensor, ...]]:
    """The call's signature, or None if it has no shortcut, and the tensors that one would take."""
    if torch.compiler.is_compiling() or is_replaced():
        return None, ()
    kind: Hashable
    lengths: tuple[Tensor, ...]
    if mask is None:
        kind, lengths = bool(getattr(module, "is_causal", False)), ()
    elif type(mask) is Mask and not mask.exposed:
        mask.repeatable = kind, lengths = mask.repeatable or _kind_and_lengths(mask)
    else:
        return None, ()
    ignored = arguments.HARMLESS
    if type(given.get("cu_seq_lens_q")) is type(given.get("cu_seq_lens_k")) is Tensor:
        lengths, ignored = (given["cu_seq_lens_q"], given["cu_seq_lens_k"]), _NO_OPTIONS
        kind = kind, layouts(*lengths)
    options: tuple[Any, ...] = dropout, scale
    for item in given.items():
        if item[0] not in ignored:
            options += item
    known = signature(q, k, v, None, options)
    return known and (known, kind), (q, k, v, *lengths)


def _kind_and_lengths(mask: Mask) -> tuple[Hashable, tuple[Tensor, ...]]:
    """Masks of one kind differ only in the values of their lengths."""
    lengths = mask.offsets, mask.offsets, mask.used, mask.leftpad
    kind = mask.shape, mask.device, mask.band, layouts(*lengths, mask.keep, mask.chosen)
    return kind, tuple(x for x in lengths if x is not None)


def _by_lengths(call: Call) -> Request:
    mask, request = call.mask, _request(call, call.band, call.bias)
    if isinstance(mask, Mask):
        request.leftpad_k, request.seqused_k = mask.leftpad, mask.used
        request.top_left = mask.band.top_left
    return request


def _with_padding_mask(call: Call, mask: Mask) -> Tensor:
    request = _request(call, mask.band, mask.keep)
    request.seqused_k = mask.filled
    out = _run(call, request)
    return out if mask.used is None else out + _run(call, _by_lengths(call))


def _by_indices(call: Call, chosen: Chosen) -> Tensor:
    request = _request(call, chosen.band, None)
    request.indices, request.index_keys = chosen.entries.transpose(1, 2), chosen.size
    request.seqused_k, request.top_left = chosen.used, chosen.band.top_left
    out = _as_eager_where_blind(call, request) if call.may_rank_padding else _run(call, request)
    if chosen.spoiled is None:
        return out
    return out.masked_fill(chosen.spoiled.any(1)[..., None, None], math.nan)


def _as_eager_where_blind(call: Call, request: Request) -> Tensor:
    """There, a query that sees no key gets the mean of all values."""
    out, lse = attend(request)
    mean = repeat_heads(call.v.mean(2, keepdim=True), call.q.shape[1]).transpose(1, 2)
    return out.where((lse != math.inf).mT[..., None], mean)


def _packed(call: Call, offsets_q: Tensor, offsets_k: Tensor) -> Request:
    """The offsets run over the rows of the whole batch."""
    request = _request(call, call.band, None)
    request.q, request.k, request.v = (x.flatten(0, 1) for x in (request.q, request.k, request.v))
    longest_q, longest_k = call.given.get("max_length_q"), call.given.get("max_length_k")
    set_sequences(
        request,
        offsets_q.to(call.q.device),
        offsets_k.to(call.q.device),
        call.q.shape[2] if longest_q is None else longest_q,
        call.k.shape[2] if longest_k is None else longest_k,
    )
    return request


def _by_dense_mask(call: Call) -> Tensor:
    mask = dense.joined(call.dense_mask(), call.bias)
    is_ours = (
        call.needs_more_than_pytorch
        or not call.q.is_cuda
        or choice.is_faster(_standing_on(call.q.device), call.q, call.k, call.v, mask, call.dropout)
    )
    if not is_ours:
        return _by_pytorch(call, mask)
    return _run(call, _request(call, FULL, mask))


@torch.compiler.assume_constant_result
def _standing_on(device: torch.device) -> choice.Standing:
    return choice.standing_on(device)


def _request(call: Call, band: Band, bias: Tensor | None) -> Request:
    q, k, v = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)
    softcap, sinks = call.given.get("softcap") or 0.0, call.given.get("s_aux")
    request = Request(q, k, v, call.scale, band.left, band.right, softcap, None, sinks)
    request.dropout, request.chunk = call.dropout, band.chunk
    request.deterministic = bool(call.given.get("deterministic"))
    if bias is not None:
        request.bias = bias if bias.dtype in (torch.bool, torch.float32) else bias.to(q.dtype)
    return request


def _run(call: Call, request: Request) -> Tensor:
    sinks = call.given.get("sinks")  # one logit for each query: (batch, heads, queries, 1)
    out, lse = attend(request, sinks is not None)
    if sinks is None:
        return out
    logits = sinks[..., 0].movedim(1, -1).reshape(out.shape[:-1])
    return (out * torch.sigmoid(lse.mT - logits)[..., None]).to(out.dtype)


def _by_pytorch(call: Call, mask: Tensor | None) -> Tensor:
    if mask is not None and mask.dtype not in (torch.bool, call.q.dtype):
        mask = mask.clamp(min=torch.finfo(call.q.dtype).min).to(call.q.dtype)
    options = call.dropout, call.scale, mask is None and call.band == CAUSAL
    return sdpa_attention_forward(call.module, call.q, call.k, call.v, mask, *options)[0]


def _eagerly(call: Call) -> tuple[Tensor, Tensor | None]:
    mask = call.dense_mask()
    if mask is not None and mask.dtype == torch.bool:
        mask = call.q.new_zeros(()).where(mask, torch.finfo(call.q.dtype).min)
    options = {"dropout": call.dropout, "scaling": call.scale, **call.given}
    eager = arguments.eager_attention_of(call.module)
    return eager(call.module, call.q, call.k, call.v, mask, **options)


def _in_ring(call: Call, needs_eager: bool) -> Tensor:
    """Inside `context_parallel`, which holds only for calls of PyTorch's function."""
    if needs_eager or not call.is_plain:
        raise Problem(
            "inside context_parallel, attention can only be causal or full",
            "This call has more, such as padding, documents, a window, a softcap or sinks.",
            fix="if it is only the shards' position_ids that look like documents, pass an "
            "attention_mask of ones",
        )
    k, v = (repeat_heads(tensor, call.q.shape[1]) for tensor in (call.k, call.v))
    out = functional.scaled_dot_product_attention(
        call.q, k, v, dropout_p=call.dropout, is_causal=call.band == CAUSAL, scale=call.scale
    )
    return out.transpose(1, 2).contiguous()
