"""The top-level name by which libraries find FlashAttention-3."""

from flash_attn_3.flash_attn_interface import *  # noqa: F403
