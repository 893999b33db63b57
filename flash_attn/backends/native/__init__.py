"""The `hopper`, `portable` and `turing` families, which live in the C library."""

from flash_attn.backends.native.backend import Native
from flash_attn.backends.native.loader import gpu_of

__all__ = ["Native", "gpu_of"]
