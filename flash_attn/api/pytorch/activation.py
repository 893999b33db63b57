"""`activate`: puts our kernels under PyTorch's attention operator.

It is the operator that gets another kernel, and no Python name is replaced. So a function that was
imported earlier is reached too, as are PyTorch's own modules and the compiler.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_attn.api.pytorch import flash_operators, varlen
from flash_attn.api.pytorch.choice import is_faster, is_served, standing_on
from flash_attn.api.pytorch.heads_first import attend_heads_first
from flash_attn.api.pytorch.shortcuts import Shortcuts, signature
from flash_attn.core.request import Request
from flash_attn.core.torch_compat import (
    FLASH_FORWARD,
    composite_kernel,
    flash_is_enabled,
    forget_traced_kernels,
    in_context_parallel,
    in_dispatch_mode,
)
from flash_attn.dispatch.dtensor import is_dtensor
from flash_attn.dispatch.tracing import in_any_mode
from flash_attn_dist import VERSION
from flash_attn_dist.errors import Problem

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_pytorchs = composite_kernel(_ATTENTION)
_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # from torch 2.7 on

_shortcuts = Shortcuts()
_lock = threading.Lock()
_handles: set["Activation"] = set()
_installed = ExitStack()


class Activation:
    """Our kernels serve PyTorch's attention until every such handle has been removed."""

    def remove(self) -> None:
        with _lock:
            _handles.discard(self)
            if not _handles:
                _installed.close()

    def __enter__(self) -> "Activation":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.remove()


def activate() -> Activation:
    """Run PyTorch's attention on our kernels, in the whole process, until `remove()`.

    That is `scaled_dot_product_attention`, also inside `context_parallel`, and `varlen_attn`.
    PyTorch keeps the calls that we do not serve, and those on which it is faster. The result is
    also a context manager.
    """
    with _lock:
        if not _handles:
            _install()
        _handles.add(handle := Activation())
    return handle


def list_with_pytorch() -> None:
    """Offer `activate` to `activate_flash_attention_impl`, in releases that have that."""
    if register := getattr(torch.nn.attention, "register_flash_attention_impl", None):
        register("flash-attn", register_fn=activate)


def _install() -> None:
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        undo.callback(forget_traced_kernels, _ATTENTION)
        libraries = [torch.library.Library("aten", "IMPL"), *varlen.install()]
        undo.callback(libraries.clear)  # a library's kernels go with it
        for key in ("AutogradCUDA", "CUDA", "AutogradCPU", "CPU"):
            libraries[0].impl(_ATTENTION, _attention, key)
        flash_operators.install(libraries[0])
        forget_traced_kernels(_ATTENTION)
        # The compiler's caches on disk must not mix graphs that have our operators with others.
        config: Any = getattr(torch.compiler, "config", None)
        if hasattr(config, "cache_key_tag"):
            undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
            config.cache_key_tag += f"flash-attn {VERSION}"
        _installed.push(undo.pop_all())


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **unknown: Any,
) -> Tensor:
    """The operator's kernel. It runs above autograd, and after autocast."""
    # `sdpa_kernel` may have asked for another backend, and a later torch may have another option.
    if flash_is_enabled() and not unknown:
        options = dropout, is_causal, scale, enable_gqa
        tensors = (q, k, v) if mask is None else (q, k, v, mask)
        known = signature(q, k, v, mask, options)
        shortcut = _shortcuts.get(known) if known else None
        if shortcut and (out := shortcut(tensors)) is not None:
            return out
        first_call = partial(_shortcuts.first_call, known, tensors) if known else None
        if (out := _our_attention(q, k, v, mask, *options, first_call)) is not None:
            return out
    if enable_gqa:  # which torch 2.4 lacks
        unknown["enable_gqa"] = True
    pytorchs = _ATTENTION.decompose if in_any_mode() or type(q) is not Tensor else _pytorchs
    return pytorchs(q, k, v, mask, dropout, is_causal, scale=scale, **unknown)


def _our_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    first_call: Callable[[Request], Tensor | None] | None,
) -> Tensor | None:
    """None leaves the call to PyTorch, which serves it or says what is wrong."""
    if not _is_ours(q, k, v, mask, dropout):
        return None
    in_ring = is_dtensor(q) and in_context_parallel()
    # The ring runs over this operator. Checkpoint policies and the FLOP counter know it.
    if (
        (in_ring or (in_dispatch_mode() and not is_dtensor(q)))
        and mask is None
        and flash_operators.can_stand_for(q, k, v, dropout, is_causal, enable_gqa)
    ):
        return FLASH_FORWARD(q, k, v, 0.0, is_causal, scale=scale)[0]
    if in_ring:
        return None
    try:
        return attend_heads_first(q, k, v, mask, dropout, is_causal, scale, enable_gqa, first_call)
    except Problem:
        return None


def _is_ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    return (
        is_served(q, k, v, mask, dropout)
        and is_faster(standing_on(q.device), q, k, v, mask, dropout)
        and not _is_exporting()  # a saved program would need this package
    )
