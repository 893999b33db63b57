"""The fused cross entropy as a module."""

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

_REDUCTIONS = ("mean", "sum", "none")


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy_loss`, reduced. "mean" is over the labels that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in _REDUCTIONS:
            raise NotImplementedError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.inplace_backward = lse_square_scale, inplace_backward
        self.process_group, self.return_z_loss = process_group, return_z_loss

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The loss of (rows, classes) logits, or with `return_z_loss` the pair (loss, z-loss)."""
        losses, z_losses = cross_entropy_loss(
            input,
            target,
            precomputed_lse,
            self.label_smoothing,
            self.logit_scale,
            self.lse_square_scale,
            self.ignore_index,
            self.inplace_backward,
            self.process_group,
        )
        loss = self._reduce(losses, target)
        return (loss, self._reduce(z_losses, target)) if self.return_z_loss else loss

    def _reduce(self, losses: Tensor, target: Tensor) -> Tensor:
        if self.reduction == "mean":
            return losses.sum() / (target != self.ignore_index).sum()
        return losses.sum() if self.reduction == "sum" else losses
