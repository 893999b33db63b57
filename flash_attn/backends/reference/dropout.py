"""The hash that decides which weights are kept, as `csrc/include/flash_attn.h` defines it."""

import math

from torch import Tensor

_WORD = 0xFFFFFFFF  # uint32 arithmetic is done in int64, whose products wrap without harm


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x7FEB352D & _WORD
    x = (x ^ (x >> 15)) * 0x846CA68B & _WORD
    return x ^ (x >> 16)


def kept(dropout: float, rng_state: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Whether each weight is kept. `head` is sequence * heads + head; the three broadcast."""
    row = _mix(_mix(rng_state[0] + head) ^ _mix(rng_state[1] + query))
    bits = _mix(row ^ (key // 2 * 0x9E3779B9))
    return (bits >> (key % 2 * 16)) & 0xFFFF >= math.floor(dropout * 65536)
