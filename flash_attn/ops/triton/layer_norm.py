"""LayerNorm and RMSNorm, fused with the dropout and the residual sum that come before them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from flash_attn.ops.fused.dispatch import check_device
from flash_attn.ops.fused.norm import Inputs, Options, normalize
from flash_attn_dist.errors import Problem


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalise stream = dropout(x * rowscale) + dropout(x1) + residual over its last axis.

    Returns y, or a tuple of y and then, in this order: y1 if there is a `weight1`, the stream if
    `prenorm`, and the keep-masks of x and x1 (None if unused) if `return_dropout_mask`.

    Args:
        x: (..., width).
        weight: (width).
        bias: (width).
        residual: shaped as x. Its dtype is the stream's.
        x1: shaped as x; the output of a parallel branch.
        weight1: (width), for a second result from the same normalised values.
        bias1: (width), for that result.
        eps: added to the variance.
        dropout_p: the share of x and of x1 to drop. Pass 0 when evaluating.
        rowscale: (...) a factor for each row of x. It excludes `x1`.
        prenorm: also return the stream.
        residual_in_fp32: without a residual, make the stream fp32 rather than x's dtype.
        zero_centered_weight: multiply by 1 + weight.
        is_rms_norm: do not subtract the mean.
        return_dropout_mask: also return the two masks.
        out_dtype: y's dtype; by default x's.
        out: a buffer for y.
        residual_out: a buffer for the stream.
    """
    inputs = Inputs(x, x1, residual, rowscale, weight, bias, weight1, bias1)
    _check(inputs, out, residual_out, dropout_p)
    if residual is not None:
        stream_dtype = residual.dtype
    else:
        stream_dtype = torch.float32 if residual_in_fp32 else x.dtype
    options = Options(
        eps=float(eps),
        dropout=float(dropout_p),
        rms=bool(is_rms_norm),
        zero_centered=bool(zero_centered_weight),
        out_dtype=(out_dtype or x.dtype) if out is None else out.dtype,
        stream_dtype=stream_dtype,
        returns_stream=prenorm or residual_out is not None,
        returns_masks=return_dropout_mask,
    )
    y, y1, stream, mask, mask1 = normalize(inputs, options, out, residual_out)
    extras = [] if weight1 is None else [y1]
    extras += [stream] if prenorm else []
    extras += [mask, mask1] if return_dropout_mask else []
    return (y, *extras) if extras else y


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    tensors = x, weight, bias, residual, x1, weight1, bias1
    before = eps, dropout_p, rowscale, prenorm, residual_in_fp32, zero_centered_weight
    return layer_norm_fn(*tensors, *before, True, return_dropout_mask, out_dtype, out, residual_out)


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """The norm, then a linear layer. With `prenorm` it returns (result, stream)."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else linear_weight.dtype
    normed = layer_norm_fn(
        x,
        norm_weight,
        norm_bias,
        residual,
        eps=eps,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
        out_dtype=dtype,
    )
    result = linear(normed[0] if prenorm else normed, linear_weight, linear_bias)
    return (result, normed[1]) if prenorm else result


class RMSNorm(torch.nn.Module):
    """`rms_norm_fn` with a weight of its own. It drops only in training."""

    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make every gain 1."""
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """y, or (y, stream) with `prenorm`."""
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop is not None and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )


def _check(inputs: Inputs, out: Tensor | None, residual_out: Tensor | None, p: float) -> None:
    x, x1, residual, rowscale, weight, bias, weight1, bias1 = inputs
    if not x.dim() or not x.is_floating_point():
        raise Problem(f"x must be floats of shape (..., width), not {x.dtype} {tuple(x.shape)}")
    like_x = {"x1": x1, "residual": residual, "out": out, "residual_out": residual_out}
    like_a_row = {"weight": weight, "bias": bias, "weight1": weight1, "bias1": bias1}
    for shape, tensors in (
        (x.shape, like_x),
        (x.shape[-1:], like_a_row),
        (x.shape[:-1], {"rowscale": rowscale}),
    ):
        check_device(x, **tensors)
        for name, tensor in tensors.items():
            if tensor is not None and tensor.shape != shape:
                raise Problem(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if x1 is not None and rowscale is not None:
        raise Problem("rowscale and x1 exclude each other", fix="multiply x by rowscale first")
    if bias1 is not None and weight1 is None:
        raise Problem("bias1 needs weight1")
    if not 0 <= p < 1:
        raise Problem(f"dropout_p must be at least 0 and below 1, not {p}")
