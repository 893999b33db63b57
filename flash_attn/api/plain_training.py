"""A short way for the usual training call, which has only options and perhaps offsets.

Autograd runs a GPU's backward pass on another thread. So in a small model each pass starts with
cold caches, and every function on its way costs microseconds.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn.api.pytorch.shortcuts import Shortcuts, signature
from flash_attn.core.arguments import set_sequences
from flash_attn.core.request import Request
from flash_attn.dispatch.repeats import layouts
from flash_attn.dispatch.viewed import ViewedCall

_shortcuts = Shortcuts()


def train(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], *offsets: Any
) -> Tensor | None:
    """The output, or None, having done nothing, if the call must go through `attend`.

    The options are the scale, both sides of the window, the softcap, dropout and `deterministic`.
    With the offsets of q and k, their longest lengths follow.
    """
    if not (type(q) is Tensor and q.requires_grad and torch.is_grad_enabled()):
        return None
    if (known := signature(q, k, v, None, options)) is None:
        return None
    if offsets:
        if not type(offsets[0]) is type(offsets[1]) is Tensor:
            return None
        known = known, layouts(*offsets)
    if (call := _shortcuts.get(known)) is None:
        if q.is_meta or _may_be_converted(q, k, v, *offsets):
            return None
        call = ViewedCall(_request(q, k, v, options, offsets))
        _shortcuts.remember(known, call)
    return call((q, k, v, *offsets))


def _may_be_converted(*tensors: Tensor) -> bool:
    """By autocast, or by the checks. The backward pass should get the converted tensor."""
    return any(x.dtype not in (torch.float16, torch.bfloat16, torch.int32) for x in tensors)


def _request(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], offsets: tuple[Tensor, ...]
) -> Request:
    request = Request(q, k, v, *options[:4])
    request.dropout, request.deterministic, *longest = options[4:]
    if offsets:
        set_sequences(request, offsets[0], offsets[1], *longest)
    return request
