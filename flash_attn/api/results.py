"""What FlashAttention-2's training functions return."""

from typing import Any

from flash_attn.core.attend import attend
from flash_attn.core.autograd import Packing
from flash_attn.core.dropout_map import dropout_map
from flash_attn.core.request import Request


def training_result(
    request: Request, return_attn_probs: bool, packing: Packing | None = None
) -> Any:
    """out, or (out, lse, S_dmask)."""
    out, lse = attend(request, return_attn_probs, packing)
    return (out, lse, dropout_map(request)) if return_attn_probs else out
