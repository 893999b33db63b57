"""The hash that decides which weights are kept, as `csrc/include/flash_attn.h` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl


class Dropout(NamedTuple):
    rng_state: tl.tensor
    threshold: tl.tensor  # out of 65536
    boost: tl.tensor  # of the weights that are kept


@triton.jit
def kept(dropout: Dropout, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Whether each weight is kept. `head` is sequence * heads + head; the three broadcast."""
    head_seed, query_seed = tl.load(dropout.rng_state), tl.load(dropout.rng_state + 1)
    row = _mix(_mix((head_seed + head).to(tl.uint32)) ^ _mix((query_seed + query).to(tl.uint32)))
    bits = _mix(row ^ ((key >> 1).to(tl.uint32) * 0x9E3779B9))
    return tl.where(key & 1 == 1, bits >> 16, bits & 0xFFFF).to(tl.int32) >= dropout.threshold


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)
