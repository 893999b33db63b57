"""Repeats a call in PyTorch's layout without deciding anything again.

In a small model the decisions take longer than the launch, which needs only the tensors' addresses.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_attn.backends import selection
from flash_attn.backends.interface import Replay
from flash_attn.core.request import Request, tensors_of
from flash_attn.core.stacking import View, start_alike
from flash_attn.core.torch_compat import in_deterministic_mode
from flash_attn.dispatch import execute, repeats
from flash_attn.dispatch.autograd import needs_gradient
from flash_attn.dispatch.missing_gradients import caches_with_learnt_rows, have_learnt_rows
from flash_attn.dispatch.tracing import in_any_mode
from flash_attn.dispatch.viewed import ViewedCall

# From q, k, v and the call's other tensors, in the order of a request's fields, to the output.
# It returns None, having done nothing, if it cannot serve them.
Shortcut = Callable[[tuple[Tensor, ...]], Tensor | None]

_are_plain = frozenset({int, float, bool, str, type(None)}).issuperset  # none can change in place


def signature(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: tuple[Any, ...]
) -> Hashable:
    """Everything about a call but its addresses. None if it needs more than a launch."""
    if in_any_mode() or not type(q) is type(k) is type(v) is Tensor or q.is_nested:
        return None
    if not _are_plain(map(type, options)) or (caches_with_learnt_rows and have_learnt_rows(k, v)):
        return None
    if mask is not None and (type(mask) is not Tensor or mask.requires_grad):
        return None
    return (
        q.shape, q.stride(), q.dtype, q.get_device(), q.is_cuda,
        k.shape, k.stride(), k.dtype, k.get_device(),
        v.shape, v.stride(), v.dtype, v.get_device(),
        mask is None or (mask.shape, mask.stride(), mask.dtype, mask.get_device()), options,
        torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
        selection.epoch, in_deterministic_mode(),
    )  # fmt: skip


class Shortcuts(dict[Hashable, Shortcut]):
    """Calls that have run before, by signature. It keeps none of their tensors."""

    def __init__(self, heads_first_output: bool = True) -> None:
        self._heads_first_output = heads_first_output

    def first_call(
        self, call: Hashable, tensors: tuple[Tensor, ...], request: Request
    ) -> Tensor | None:
        """Run the request that was made of these tensors, and remember it if that can be done.

        It returns None, having done nothing, for a call that needs more than views and a launch.
        """
        trains, others = needs_gradient(request), [x for x in tensors_of(request) if x is not None]
        if list(map(id, others[3:])) != list(map(id, tensors[3:])):
            return None
        if (views := self._views(tensors, request)) is None:
            return None
        shortcut: Shortcut
        if trains:
            if any(math.prod(view.given) != math.prod(view.shape) for view in views):
                return None  # the keys were cut
            shortcut = viewed = ViewedCall(request, views)
            out = viewed(tensors)
        elif request.dropout:
            return None
        else:
            out = views[3].back(execute.forward(request, False)[0])
            known = repeats.look_up(request, False)[1]
            if known is None or not start_alike(known.form.tensors_of(request), tensors):
                return out
            shortcut = partial(_infer, known.replay, execute.allocator(out))
        self.remember(call, shortcut)
        return out

    def remember(self, call: Hashable, shortcut: Shortcut) -> None:
        if len(self) >= repeats.CAPACITY:
            self.clear()
        self[call] = shortcut

    def _views(self, tensors: Sequence[Tensor], r: Request) -> list[View] | None:
        """Of q, k, v and the output. None if q is empty or expanded, or the output needs a copy."""
        q = tensors[0]
        if q.is_meta or q.ndim != 4 or not 0 < q.numel() == r.q.numel():
            return None
        batch, heads, rows, _ = q.shape
        transposes = r.q.ndim == 3 or len(r.q) == batch  # or else each head is a sequence
        dim = r.v.shape[-1]
        written = *r.q.shape[:-1], dim
        if not self._heads_first_output:
            of_out = View((batch, rows, heads, dim), False, written)
        elif transposes and q.is_contiguous() and min(heads, rows) > 1:
            return None
        else:
            of_out = View((batch, heads, rows, dim), transposes, written)
        pairs = zip(tensors, (r.q, r.k, r.v), strict=False)
        return [*(View(given.shape, transposes, view.shape) for given, view in pairs), of_out]


def _infer(
    replay: Replay, new_out: repeats.Allocator, tensors: tuple[Tensor, ...]
) -> Tensor | None:
    out = new_out()
    return out if replay((*tensors, out, None)) else None
