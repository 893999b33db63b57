"""Remembers calls, because checking and describing a small one takes longer than launching it.

A model makes the same call in each layer and each step, with only the addresses changed.
"""

from collections.abc import Hashable
from typing import NamedTuple

from flash_attn.backends import selection
from flash_attn.backends.interface import Replay
from flash_attn.core.request import Operands, Request, Sizes, options_of

Signature = tuple[Hashable, ...]


class Repeat(NamedTuple):
    """All the work that two calls of one signature share."""

    sizes: Sizes
    lse_shape: tuple[int, ...]
    replay: Replay


_CAPACITY = 1024
_repeats: dict[Signature, Repeat] = {}


def look_up(request: Request, inputs: Operands, variant: str) -> tuple[Signature, Repeat | None]:
    """A call's signature, which is everything but its addresses, and what is known of it."""
    try:
        signature = (
            variant,
            selection.epoch,
            options_of(request),
            *[
                t if t is None else (t.shape, t.stride(), t.dtype, t.device, type(t))
                for t in inputs
            ],
        )
        return signature, _repeats.get(signature)
    except (AttributeError, TypeError):  # an argument of the wrong type, which the checks name
        return (), None


def remember(signature: Signature, repeat: Repeat) -> None:
    """The signature must hold nothing that can change in place, such as a scale in a tensor."""
    if len(_repeats) >= _CAPACITY:
        _repeats.clear()
    if signature:
        _repeats[signature] = repeat
