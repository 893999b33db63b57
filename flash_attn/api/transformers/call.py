"""One layer's call, and what its mask and arguments amount to."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from flash_attn.api.transformers import dense
from flash_attn.api.transformers.arguments import LAYER_MASK, refuse
from flash_attn.api.transformers.mask import Band, Mask

FULL, CAUSAL = Band(), Band(right=0)


@dataclass
class Call:
    """q, k and v are (batch, heads, seqlen, dim). `given` holds the other keywords."""

    module: Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: float
    scale: float | None
    given: dict[str, Any]

    @property
    def bias(self) -> Tensor | None:
        return self.given.get("position_bias")

    @property
    def has_indexer(self) -> bool:
        return not (self.given.get("indices") is self.given.get("block_indices") is None)

    @property
    def named(self) -> tuple[Tensor, int] | None:
        """An indexer's (batch, its heads, queries, n) entries, and how many keys each names."""
        tokens, blocks = self.given.get("indices"), self.given.get("block_indices")
        if blocks is not None:
            size = getattr(getattr(self.module, "config", None), "index_block_size", None)
            if size is None or blocks.ndim != 4 or tokens is not None or self.mask is None:
                refuse("block_indices")
            return blocks, size
        if tokens is not None and tokens.ndim != 3:
            refuse(f"indices of shape {tuple(tokens.shape)}")
        return None if tokens is None else (tokens[:, None], 1)

    @property
    def may_rank_padding(self) -> bool:
        """Whether the results at the positions of padding can sway the next layer's indexer.

        Where MiniMax M3 hands a mask to attention, its indexer does not read that mask.
        """
        mask = self.mask
        if self.given.get("block_indices") is None or self.given.get(LAYER_MASK) is not mask:
            return False
        return isinstance(mask, Mask) and not (mask.is_described and mask.is_only_band)

    @property
    def mask_fits(self) -> bool:
        """Whether it is one of ours, and made for these tensors."""
        mask, (batch, _, queries, _) = self.mask, self.q.shape
        shape = batch, 1, queries, self.k.shape[2]
        return isinstance(mask, Mask) and mask.shape == shape and mask.device == self.q.device

    @property
    def band(self) -> Band:
        """Only where a model makes no mask does its flag count."""
        if isinstance(self.mask, Mask):
            return self.mask.band
        is_causal = self.given.get("is_causal")
        if is_causal is None:
            is_causal = getattr(self.module, "is_causal", False)
        return CAUSAL if is_causal else FULL

    @property
    def is_described(self) -> bool:
        """Whether the kernels can take the mask as it is described."""
        mask, queries, keys = self.mask, self.q.shape[2], self.k.shape[2]
        if self.has_indexer:
            return False
        if mask is None:  # the flag's diagonal starts at the top left
            return queries in (1, keys) or self.band == FULL
        if not (isinstance(mask, Mask) and mask.is_described):
            return False
        if mask.chosen is not None or not self.mask_fits:
            return False
        if self.bias is not None:  # the kernels take one bias, and give it no gradient past a pad
            return mask.keep is None and mask.leftpad is None and mask.offsets is None
        return mask.keep is None or mask.filled is not None or mask.band != FULL

    @property
    def has_only_band(self) -> bool:
        """Documents aside."""
        mask = self.mask
        if self.bias is not None or self.has_indexer:
            return False
        if isinstance(mask, Mask) and self.is_described:
            return mask.keep is None and mask.used is None and mask.leftpad is None
        return mask is None

    @property
    def offsets(self) -> tuple[Tensor, Tensor] | None:
        """Of packed queries and keys: the caller's, or else the mask's."""
        if self.given.get("cu_seq_lens_q") is not None:
            # Beside the mask of a padded batch they count only the real tokens, and say no more.
            is_one_row = self.q.shape[0] == 1 and self.q.shape[2] == self.k.shape[2]
            if is_one_row or self.has_only_band:
                return self.given["cu_seq_lens_q"], self.given["cu_seq_lens_k"]
        if isinstance(self.mask, Mask) and self.mask.offsets is not None and self.is_described:
            return self.mask.offsets, self.mask.offsets
        return None

    @property
    def is_plain(self) -> bool:
        """Whether PyTorch's `is_causal` says all."""
        if not self.has_only_band or self.offsets is not None or self.needs_more_than_pytorch:
            return False
        return self.band == FULL or (
            self.band == CAUSAL and self.q.shape[2] in (1, self.k.shape[2])
        )

    @property
    def needs_more_than_pytorch(self) -> bool:
        return any(self.given.get(name) is not None for name in ("softcap", "s_aux", "sinks"))

    def dense_mask(self) -> Tensor | None:
        """All but the position bias."""
        queries, keys = self.q.shape[2], self.k.shape[2]
        mask = dense.plain(self.mask, keys)
        if mask is None and self.band == CAUSAL and queries > 1:
            mask = self.q.new_ones(queries, keys, dtype=torch.bool).tril()
        if (named := self.named) is not None:
            mask = dense.joined(mask, dense.chosen(*named, self.q, self.k))
        if (offsets := self.offsets) is not None:
            mask = dense.joined(mask, dense.documents(*offsets, self.q, self.k))
        return mask
