"""An attention implementation for transformers that takes the model's own mask."""

import math
from typing import Any

import torch
from torch import Tensor

from flash_attn.api.sdpa import attend_heads_first

# transformers treats a name with "flash" in it as FlashAttention's, which takes no such mask.
_NAME = "any_mask"


def register_with_transformers() -> str:
    """Register the implementation, and return the name to pass as `attn_implementation`.

    Unlike "flash_attention_2", it serves masks with images or prefixes, and learnt position biases.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    return _NAME


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_unused: Any,
) -> tuple[Tensor, None]:
    """`sdpa_mask` gives no mask where plain causal attention, or none, says the same."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    bias = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if position_bias is not None:
        if bias is None:
            bias = position_bias
        elif bias.dtype == torch.bool:
            bias = position_bias.where(bias, -math.inf)
        else:
            bias = position_bias + bias
    if len(query) < len(key):  # learnt queries that the whole batch shares
        query = query.expand(len(key), -1, -1, -1)
    options = dropout, is_causal, scaling, softcap or 0.0, s_aux
    return attend_heads_first(query, key, value, bias, *options), None
