"""Training calls on the caller's own tensors, of which the request's may be views.

That spares the views and their autograd nodes. The first call has the same node as its repeats,
since checkpointing pairs the tensors that two calls have saved.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from flash_attn.core.request import Request
from flash_attn.core.stacking import View, start_alike
from flash_attn.core.torch_compat import bare_apply
from flash_attn.dispatch import execute, repeats
from flash_attn.dispatch.attend import draw_rng_state
from flash_attn.dispatch.autograd import Attention


class ViewedCall:
    """`views` are of q, k, v and the output. Only q, k and v get gradients."""

    def __init__(self, request: Request, views: Sequence[View] = ()) -> None:
        self._drops = bool(request.dropout)
        if self._drops:  # a form notes only that there is such a tensor
            request = replace(request, rng_state=request.q)
        self.form = repeats.Form(request, views)
        self.known: repeats.Repeat | None = None

    def __call__(self, tensors: tuple[Tensor, ...]) -> Tensor:
        """Takes the caller's q, k and v, and then the request's other tensors but `rng_state`."""
        q, k, v = tensors[:3]
        if self._drops:
            tensors = q, k, v, draw_rng_state(q), *tensors[3:]
        out: Tensor = _apply((self, tensors), q, k, v)
        return out

    def run_with_checks(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """(out, lse) of the first call, and of any that cannot be replayed."""
        request = self.form.with_tensors(tensors)
        out, lse, _ = execute.run_forward(request)
        if self.form.views:
            out = self.form.views[3].back(out).detach()  # autograd restricts a function's views
        known = repeats.look_up(request, True)[1]
        if known and start_alike(self.form.tensors_of(request), tensors):
            self.known = replace(known, new_result=execute.allocator(out))
        return out, lse


class _ViewedAttention(Attention):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, given: tuple[ViewedCall, Sequence[Tensor]], *_qkv: Tensor
    ) -> Tensor:
        call, tensors = given
        known, is_done = call.known, False
        if known and known.new_lse:
            out, lse = known.new_result(), known.new_lse()
            is_done = known.replay((*tensors, out, lse))
        if not is_done:
            out, lse = call.run_with_checks(tensors)
        ctx.form, ctx.stacks = call.form, None
        ctx.save_for_backward(out, lse, *tensors)
        return out


_apply = bare_apply(_ViewedAttention)
