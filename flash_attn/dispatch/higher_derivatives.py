"""Only first derivatives in reverse mode exist. These make any other raise an error."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn.core.torch_compat import in_forward_ad
from flash_attn_dist.errors import Problem

_REMEDY = (
    "for this call, use torch.nn.functional.scaled_dot_product_attention "
    "inside `with sdpa_kernel(SDPBackend.MATH)`"
)


class FirstDerivatives(torch.autograd.Function):
    """Ties gradients to what they depend on, so that differentiating them raises an error.

    `once_differentiable` makes no such tie, and `torch.autograd.grad` then skips its error.
    """

    @staticmethod
    def forward(
        ctx: Any, gradients: tuple[Tensor | None, ...], *_inputs: Any
    ) -> tuple[Tensor | None, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise Problem(
            "flash attention has no second derivative, so autograd cannot differentiate twice",
            "Gradient penalties and Hessian-vector products need one.",
            fix=_REMEDY,
        )


def refuse_tangents(arguments: Iterable[Any]) -> None:
    if in_forward_ad() and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
        for argument in arguments
    ):
        raise Problem(
            "flash attention has no forward-mode derivative",
            "torch.func.jvp, jacfwd and dual tensors need one.",
            fix=_REMEDY,
        )
