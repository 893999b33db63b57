"""The state that `MHA` keeps between the steps of a generation."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class InferenceParams:
    """New rows go at `lengths_per_sample`, or else at `seqlen_offset`. The caller advances them."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0  # the first row of the caches that this batch uses
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)  # caches by `layer_idx`
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Start anew in the same tensors, whose addresses a CUDA graph may hold."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()
