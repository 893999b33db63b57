"""Every name that libraries import from FlashAttention-4's module of this name."""

from .private import _flash_attn_bwd, _flash_attn_fwd, _validate_head_dims, flash_attn_combine
from .training import flash_attn_func, flash_attn_varlen_func

__all__ = [
    "_flash_attn_bwd",
    "_flash_attn_fwd",
    "_validate_head_dims",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
]
