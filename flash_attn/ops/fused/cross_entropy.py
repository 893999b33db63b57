"""The two passes of cross entropy that touch the logits. Neither makes an fp32 copy of them.

Both take int64 labels that count from the first of these logits, and may lie outside them.
Tracers see each pass as one operator, since a trace would unroll the loop over the rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flash_attn.ops.fused.dispatch import runs_kernels
from flash_attn_dist.errors import Problem

# Without the kernels, one step widens this share of the rows. Small steps would be all overhead.
_STEPS, _LEAST_STEP_ELEMENTS = 32, 2**16


def _statistics(logits: Tensor, labels: Tensor, scale: float, sums: bool) -> Tensor:
    """(3, rows): each scaled row's logsumexp, its label's logit or 0, and if `sums` its sum."""
    if runs_kernels(logits):
        from flash_attn.ops.fused.kernels import cross_entropy

        return cross_entropy.statistics(logits, labels, scale, sums)
    result = _new_statistics(logits).zero_()
    for rows, x in _widened_steps(logits, scale):
        column, inside = _columns(labels[rows], x)
        result[1, rows] = x.gather(1, column).where(inside, 0)[:, 0]
        if sums:
            result[2, rows] = x.sum(1)
        result[0, rows] = x.logsumexp(1)
    return result


def fill_gradient(
    dlogits: Tensor, logits: Tensor, labels: Tensor, factors: Tensor, scale: float
) -> Tensor:
    """scale * (a * exp(scale * logits - lse) - b * one_hot - c), for the factors (lse, a, b, c).

    Where a is 0 the logits may hold anything. `dlogits` may be `logits`; its last stride is 1.
    """
    if runs_kernels(logits):
        from flash_attn.ops.fused.kernels import cross_entropy

        cross_entropy.fill_gradient(dlogits, logits, labels, factors, scale)
        return dlogits
    for rows, x in _widened_steps(logits, scale):
        lse, of_softmax, of_label, of_all = factors[:, rows, None]
        column, inside = _columns(labels[rows], x)
        x.sub_(lse).exp_().masked_fill_(of_softmax == 0, 0).mul_(of_softmax).sub_(of_all)
        dlogits[rows] = x.scatter_add_(1, column, -of_label.where(inside, 0)).mul_(scale)
    return dlogits


def refuse_second_derivative() -> None:
    """For a backward pass to call."""
    if torch.is_grad_enabled():
        raise Problem(
            "cross_entropy_loss has no second derivative, which create_graph=True asks for",
            fix="use torch.nn.functional.cross_entropy for this loss",
        )


def _gradient(logits: Tensor, labels: Tensor, factors: Tensor, scale: float) -> Tensor:
    return fill_gradient(_new_gradient(logits), logits, labels, factors, scale)


def _widened_steps(logits: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    count, classes = logits.shape
    step = max(count // _STEPS, _LEAST_STEP_ELEMENTS // classes, 1)
    for start in range(0, count, step):
        rows = slice(start, start + step)
        yield rows, logits[rows].to(torch.float32, copy=True).mul_(scale)


def _columns(labels: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """An index that is safe for every label, and whether it is the label."""
    column = labels.clamp(0, x.shape[1] - 1)
    return column[:, None], (column == labels)[:, None]


def _new_statistics(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((3, logits.shape[0]), dtype=torch.float32)


def _new_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _define(
    name: str, schema: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    qualified = f"flash_attn::{name}"
    torch.library.define(qualified, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)
    operator: Callable[..., Tensor] = getattr(torch.ops.flash_attn, name).default
    return operator


statistics = _define(
    "cross_entropy_statistics",
    "(Tensor logits, Tensor labels, float scale, bool sums) -> Tensor",
    _statistics,
    _new_statistics,
)
gradient = _define(
    "cross_entropy_gradient",
    "(Tensor logits, Tensor labels, Tensor factors, float scale) -> Tensor",
    _gradient,
    _new_gradient,
)


# `torch.export` keeps the operator and drops the autograd function around it, so it needs a rule.
def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, labels, ctx.scale, _ = inputs
    ctx.save_for_backward(logits, labels, output)


def _statistics_backward(ctx: Any, given: Tensor) -> tuple[Tensor, None, None, None]:
    refuse_second_derivative()
    (logits, labels, result), (dlse, dpicked, dsum) = ctx.saved_tensors, given
    factors = torch.stack((result[0], dlse, -dpicked, -dsum))
    return gradient(logits, labels, factors, ctx.scale), None, None, None


torch.library.register_autograd(
    "flash_attn::cross_entropy_statistics", _statistics_backward, setup_context=_save
)
