"""Whether a forward pass may be rounded to 8 bits.

Compiled graphs and saved programs hold no answer, and a change forgets every remembered call.
"""

from functools import cache

from flash_attn.core.torch_compat import serves_gradient
from flash_attn_dist.settings import Settings

open_blocks: dict[object, str] = {}  # of `use_precision`, oldest first


@cache
def setting() -> str:
    return Settings().precision


def requested_precision() -> str:
    """The name that `use_precision` gives, or else the setting."""
    forced = open_blocks and list(open_blocks.values())
    return forced[-1] if forced else setting()


def allows_int8() -> bool:
    return requested_precision() == "int8" and not serves_gradient()
