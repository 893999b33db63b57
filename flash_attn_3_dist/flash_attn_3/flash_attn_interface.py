"""Every name that libraries import from FlashAttention-3's module of this name."""

from flash_attn.ops.combine import flash_attn_combine
from flash_attn_3.kvcache import flash_attn_with_kvcache, get_scheduler_metadata
from flash_attn_3.private import _flash_attn_backward, _flash_attn_forward
from flash_attn_3.training import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
