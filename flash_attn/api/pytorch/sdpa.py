"""PyTorch's `scaled_dot_product_attention` as a function of this package."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from flash_attn.api.pytorch.choice import is_served
from flash_attn.api.pytorch.heads_first import attend_heads_first, repeat_heads
from flash_attn.api.pytorch.shortcuts import Shortcuts, signature
from flash_attn.core.torch_compat import in_autocast, in_context_parallel, pytorch_attention
from flash_attn.dispatch.dtensor import is_dtensor

_shortcuts = Shortcuts()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    That function gets every call that our kernels do not serve, such as one in float64.

    Args:
        query: (..., heads, seqlen_q, dim).
        key: (..., kv_heads, seqlen_k, dim). The leading axes of all three broadcast.
        value: (..., kv_heads, seqlen_k, value_dim).
        attn_mask: broadcasts to (..., heads, seqlen_q, seqlen_k). True keeps; floats are added.
        is_causal: hide later keys. Unlike this package's other masks, it aligns at the top left.
        enable_gqa: let `heads` be a multiple of `kv_heads`.
    """
    if in_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
        if attn_mask is not None and attn_mask.element_size() == 2:
            attn_mask = autocast(attn_mask)
    # `context_parallel` replaces PyTorch's function with one that makes DTensors of the shards.
    in_ring = (is_replaced() or is_dtensor(query)) and in_context_parallel()
    if not in_ring:
        options = dropout_p, is_causal, scale, enable_gqa
        tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        known = signature(query, key, value, attn_mask, options)
        shortcut = _shortcuts.get(known) if known else None
        if shortcut and (out := shortcut(tensors)) is not None:
            return out
        if is_served(query, key, value, attn_mask, dropout_p):
            first_call = partial(_shortcuts.first_call, known, tensors) if known else None
            return attend_heads_first(query, key, value, attn_mask, *options, first_call)

    if enable_gqa and not query.is_nested:  # torch 2.4 lacks this argument
        key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    current = functional.scaled_dot_product_attention
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        # Its storage is never written. It acts only if it sees the current function being called.
        return attn_mask.__torch_function__(current, (), arguments, {"scale": scale})
    has_shards = in_ring and current is not scaled_dot_product_attention and not is_dtensor(query)
    return (current if has_shards else pytorch_attention)(*arguments, scale=scale)


def is_replaced() -> bool:
    """Whether another function stands in the place of PyTorch's. The compiler guards on this."""
    return functional.scaled_dot_product_attention is not pytorch_attention


def autocast(tensor: Tensor) -> Tensor:
    """As autocast casts an input of PyTorch's attention."""
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_eligible else tensor
