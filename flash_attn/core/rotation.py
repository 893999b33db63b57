"""The rotary embedding's arithmetic."""

import torch
from torch import Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) of features as (-b, a). Pairs are neighbours, or lie half the size apart."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Turn the leading features of x (..., rows, heads, dim) by (..., rows, rotary_dim / 2)."""
    cos, sin = (
        (table.repeat_interleave(2, -1) if interleaved else torch.cat((table, table), -1))
        for table in (cos.unsqueeze(-2), sin.unsqueeze(-2))
    )
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x with each row turned, in fp32, by the tables' row at its position, or the nearest one."""
    positions = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[positions].float(), sin[positions].float()
    return apply_rotary_emb_torch(x.float(), cos, sin, interleaved).to(x.dtype)
