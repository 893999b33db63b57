"""Remembers calls, because checking and describing a small one takes longer than launching it.

A model makes the same call in each layer and each step, with only the addresses changed.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from flash_attn.core.request import Request, Sizes

# Makes a forward call again with other (q, k, v, out, lse). False if their addresses do not suit.
Launch = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], bool]
Signature = tuple[Hashable, ...]


class Repeat(NamedTuple):
    """All the work that two calls of one signature share."""

    sizes: Sizes
    launch: Launch


_CAPACITY = 1024
_repeats: dict[Signature | None, Repeat] = {}
recall = _repeats.get
forget = _repeats.clear


def signature(request: Request) -> Signature | None:
    """Everything about a request but its addresses; None if it has optional tensors."""
    r = request
    if not (
        r.cu_seqlens_q is r.cu_seqlens_k is r.seqused_q is r.seqused_k is r.leftpad_k is None
        and r.alibi_slopes is r.sinks is r.rng_state is r.batch_index is r.page_table is None
        and r.k_new is r.v_new is r.cu_seqlens_new is r.rotary_cos is r.rotary_sin is None
        and r.rotary_positions is r.q_descale is r.k_descale is r.v_descale is None
    ):
        return None
    q, k, v = r.q, r.k, r.v
    return (
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
        r.scale, r.window_left, r.window_right, r.chunk, r.softcap, r.dropout, r.splits,
        r.blind_lse,
    )  # fmt: skip


def remember(key: Signature, repeat: Repeat) -> None:
    """Keep `repeat` for `recall`."""
    if Tensor in map(type, key):  # a scale in a tensor may change in place
        return
    if len(_repeats) >= _CAPACITY:
        forget()
    _repeats[key] = repeat
