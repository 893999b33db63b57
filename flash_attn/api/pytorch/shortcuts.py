"""Repeats a call in PyTorch's layout without deciding anything again.

In a small model the decisions take longer than the launch, which needs only the tensors' addresses.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_attn.backends import selection
from flash_attn.backends.interface import Replay
from flash_attn.core.request import Request
from flash_attn.core.stacking import View, start_alike
from flash_attn.core.torch_compat import in_deterministic_mode
from flash_attn.dispatch import autograd, execute, repeats
from flash_attn.dispatch.attend import draw_rng_state
from flash_attn.dispatch.missing_gradients import caches_with_learnt_rows
from flash_attn.dispatch.tracing import in_any_mode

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
    if not _are_plain(map(type, options)):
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

    def remember(
        self, call: Hashable, tensors: Sequence[Tensor], request: Request, out: Tensor
    ) -> None:
        """`request` has just run for these tensors, and has written to where `out` starts."""
        trains = out.requires_grad  # it then has an LSE
        known = repeats.look_up(request, trains)[1]
        if known is None or (request.dropout and not trains):  # `_infer` could waste a seed
            return
        operands = [x for x in known.form.tensors_of(request) if x is not request.rng_state]
        if not start_alike(operands, tensors):
            return
        new_out = execute.allocator(tensors[0], out)
        shortcut: Shortcut = partial(_infer, known.replay, new_out)
        if trains:
            if (views := self._views(tensors, request, out)) is None:
                return
            known = replace(known, form=repeats.Form(request, views), new_out=new_out)
            shortcut = partial(_train, known, bool(request.dropout))
        if len(self) >= repeats.CAPACITY:
            self.clear()
        self[call] = shortcut

    def _views(self, tensors: Sequence[Tensor], r: Request, out: Tensor) -> list[View] | None:
        """None if a tensor was also cut or expanded."""
        pairs = list(zip((r.q, r.k, r.v), tensors, strict=False))
        if any(view.numel() != given.numel() for view, given in pairs):
            return None
        transposes = r.q.ndim == 3 or len(r.q) == len(tensors[0])  # else each head is a sequence
        of_out = View(transposes and self._heads_first_output, (*r.q.shape[:-1], out.shape[-1]))
        return [*(View(transposes, view.shape) for view, _ in pairs), of_out]


def _infer(
    replay: Replay, new_out: repeats.Allocator, tensors: tuple[Tensor, ...]
) -> Tensor | None:
    out = new_out(tensors[0])
    return out if replay((*tensors, out, None)) else None


def _train(known: repeats.Repeat, drops: bool, tensors: tuple[Tensor, ...]) -> Tensor | None:
    if caches_with_learnt_rows:
        return None
    if drops:
        tensors = *tensors[:3], draw_rng_state(tensors[0]), *tensors[3:]
    return autograd.record_repeat(known, tensors)
