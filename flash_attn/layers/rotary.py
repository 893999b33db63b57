"""Rotary position embeddings (Su et al., 2021), optionally with xPos decay (Sun et al., 2022)."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from flash_attn.core.rotation import apply_rotary_emb_torch, rotate_half
from flash_attn.core.stacking import stacked_qkv
from flash_attn.ops.triton.rotary import apply_rotary, rotate_stack
from flash_attn_dist.errors import Problem

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_P = ParamSpec("_P")
_Compute = Callable[[torch.device | None], Tensor]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with the arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn q and k in place; k by `cos_k` and `sin_k` if they are given.

    qkv is (batch, seqlen, 3, heads, dim), or (batch, seqlen, num_heads_q + 2 * kv_heads, dim).
    """
    k_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    if qkv.dim() == 4 and num_heads_q is not None:
        (_, k, _), _ = stacked_qkv(qkv, num_heads_q)
        stops = num_heads_q, num_heads_q + k.shape[2]
    else:
        _check_stack("qkv", qkv, 3)
        stops = 1, 2
    return rotate_stack(qkv, stops, (cos, sin), k_tables, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turn the k of (batch, seqlen, 2, heads, dim) in place."""
    _check_stack("kv", kv, 2)
    return rotate_stack(kv, (1, 1), (cos, sin), (cos, sin), interleaved, seqlen_offsets)


def _check_stack(name: str, stack: Tensor, parts: int) -> None:
    if stack.dim() != 5 or stack.shape[2] != parts:
        raise Problem(
            f"{name} must have shape (batch, seqlen, {parts}, heads, dim), not {tuple(stack.shape)}"
        )


def _also_in_the_order_of_2_7(init: Callable[_P, None]) -> Callable[_P, None]:
    """FlashAttention 2.7 has pos_idx_in_fp32 before device, and nanotron passes it by position."""

    @wraps(init)
    def reordered(*arguments: Any, **options: Any) -> None:
        if len(arguments) > 5 and isinstance(arguments[5], bool):
            options["pos_idx_in_fp32"] = arguments[5]
            arguments = (*arguments[:5], *arguments[6:])
        init(*arguments, **options)

    return reordered


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for the first `dim` features. `scale_base` turns xPos on; 512 is usual."""

    inv_freq: Tensor
    scale: Tensor | None

    @_also_in_the_order_of_2_7
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        """`pos_idx_in_fp32` is kept for subclasses to read. Positions here are always fp32."""
        super().__init__()
        self.dim, self.base, self.pos_idx_in_fp32 = dim, float(base), pos_idx_in_fp32
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turn qkv in place; or, given kv, take the first argument as q and return (q, kv).

        Offsets in a tensor are not read on the host, so `max_seqlen` must then size the tables.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise Problem("seqlen_offset is a tensor, and no tables exist", fix="pass max_seqlen")
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def reset_parameters(self) -> None:
        """Compute the buffers anew. FSDP calls this after it has allocated a meta module."""
        self.inv_freq.copy_(self._compute_inv_freq(self.inv_freq.device))
        if self.scale is not None:
            self.scale.copy_(self._compute_scale(self.scale.device))
        self._seq_len_cached = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        """No checkpoint holds the buffers, so their values must outlive `to_empty` and casts."""
        old_inv_freq, old_scale = self.inv_freq, self.scale
        super()._apply(fn, recurse)
        _refill(self.inv_freq, old_inv_freq, self._compute_inv_freq)
        _refill(self.scale, old_scale, self._compute_scale)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers allocates a meta module's buffers by assigning uninitialised tensors."""
        old = getattr(self, name, None) if name in ("inv_freq", "scale") else None
        super().__setattr__(name, value)
        if not isinstance(old, Tensor) or not old.is_meta or value is None or value.is_meta:
            return
        if name == "scale":
            _refill(value, old, self._compute_scale)
        elif not _could_be_frequencies(value):
            _refill(value, old, self._compute_inv_freq)
        elif not torch.allclose(value, self._compute_inv_freq(value.device).to(value.dtype)):
            warnings.warn(
                f"RotaryEmbedding got an inv_freq that does not follow from base={self.base}; "
                "if that tensor is uninitialised, call reset_parameters()",
                stacklevel=2,
            )

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        if (
            old is not None
            and seqlen <= self._seq_len_cached
            and (old.device, old.dtype) == (device, dtype)
        ):
            return
        self._seq_len_cached = seqlen
        # Tables made under inference_mode could not be saved by a later training step.
        with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
            self._make_tables(seqlen, device, dtype)

    def _make_tables(
        self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        inv_freq = _exact(self.inv_freq, self._compute_inv_freq, device)
        positions = torch.arange(seqlen, device=inv_freq.device, dtype=torch.float32)[:, None]
        cos, sin = (positions * inv_freq).cos(), (positions * inv_freq).sin()
        if self.scale is not None and self.scale_base is not None:
            scale = _exact(self.scale, self._compute_scale, inv_freq.device)
            decay = scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached = (cos / decay).to(dtype)
            self._sin_k_cached = (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)


def _exact(buffer: Tensor, compute: _Compute, device: torch.device | None) -> Tensor:
    """The buffer's values in fp32, computed anew if it has none or a cast has rounded them."""
    intact = buffer.dtype == torch.float32 and not buffer.is_meta
    return buffer.to(device) if intact else compute(device)


def _refill(new: Tensor | None, old: Tensor | None, compute: _Compute) -> None:
    if new is not None and old is not None and new is not old and not new.is_meta:
        with torch.no_grad():
            new.copy_(_exact(old, compute, new.device))


def _could_be_frequencies(values: Tensor) -> bool:
    """Whether they fall from about one radian for each position, as scaled frequencies do too."""
    falling = (values.diff() <= 0).all() and 0 <= values[-1] < values[0]
    return bool(falling and 1e-6 < values[0] < 1e3)
