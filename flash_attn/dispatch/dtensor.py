"""Attention over DTensors: each rank attends over its own sequences and heads.

q's placements decide. A mesh axis that shards q over the batch or the heads keeps doing so; along
any other, q is gathered. The remaining tensors follow, and plain ones count as replicated.
`torch.distributed.tensor` is slow to import, so it is imported only once a DTensor exists.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn.core.optional_tensors import tensor_field
from flash_attn.core.request import TENSOR_FIELDS, Request, spelling
from flash_attn.dispatch import operators
from flash_attn_dist.errors import Problem


class _Axes(NamedTuple):
    """Where a tensor has the batch and the heads, counted from its end. None if it has neither."""

    batch: int | None
    heads: int | None


_ROWS, _LSE = _Axes(-4, -2), _Axes(-3, -2)
_AXES = {
    **dict.fromkeys(("q", "k", "v", "qv", "k_new", "v_new"), _ROWS),
    **dict.fromkeys(("bias", "mask_by_query", "mask_by_key"), _Axes(-4, -3)),
    **dict.fromkeys(
        ("alibi_slopes", "sinks", "q_descale", "k_descale", "v_descale"), _Axes(-2, -1)
    ),
    **dict.fromkeys(("seqused_q", "seqused_k", "leftpad_k", "rotary_positions"), _Axes(-1, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_new"), _Axes(None, None)),
    **dict.fromkeys(("batch_index", "page_table", "rng_state"), _Axes(None, None)),
    **dict.fromkeys(("rotary_cos", "rotary_sin", "mask_runs", "mask_bitmaps"), _Axes(None, None)),
}
# With one of these, a sequence's rows are not its entry of the batch axis.
_INDIRECT = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_new", "batch_index", "page_table")


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def run_on_shards(
    operator: Callable[..., tuple[Tensor, Tensor]], request: Request
) -> tuple[Tensor, Tensor]:
    """(out, lse) as DTensors."""
    q: Any = request.q
    mesh, splits, local = q.device_mesh, _splits(request), Request(*operators.flatten(request))
    for field in TENSOR_FIELDS:
        if getattr(request, field) is not None:
            setattr(local, field, _local_part(request, field, splits))
    if local.rng_state is not None:
        local.rng_state = local.rng_state + _shard_number(mesh, splits) * 2**20
    out, lse = operator(*operators.flatten(local))
    *batch, rows, heads, _ = q.shape
    return (
        _joined(out, (*batch, rows, heads, out.shape[-1]), _ROWS, mesh, splits),
        _joined(lse, (*batch, heads, rows), _LSE, mesh, splits),
    )


def _splits(request: Request) -> list[str | None]:
    """For each mesh axis, the field of `_Axes` that it splits, or None."""
    q: Any = request.q
    heads, kv_heads = q.shape[-2], request.k.shape[-2]
    by_batch = all(getattr(request, field) is None for field in _INDIRECT)
    by_batch = by_batch and q.dim() == 4 and request.k.shape[0] == q.shape[0] > 1
    splits: list[str | None] = []
    head_shards = 1
    for mesh_axis, placement in enumerate(q.placements):
        shards = head_shards * q.device_mesh.size(mesh_axis)
        # GQA: a rank needs the KV head of each of its query heads.
        keeps_groups = kv_heads in (1, heads) or kv_heads % shards == 0
        if placement.is_shard(q.dim() - 2) and keeps_groups and heads > 1:
            splits.append("heads")
            head_shards = shards
        else:
            splits.append("batch" if placement.is_shard(0) and by_batch else None)
    return splits


def _placements(shape: tuple[int, ...], axes: _Axes, splits: list[str | None]) -> list[Any]:
    """A tensor that lacks a split axis, or is broadcast along it, is replicated."""
    from torch.distributed.tensor import Replicate, Shard

    placements: list[Any] = []
    for split in splits:
        axis = None if split is None else getattr(axes, split)
        has_axis = axis is not None and -axis <= len(shape) and shape[axis] > 1
        placements.append(Shard(len(shape) + axis) if axis and has_axis else Replicate())
    return placements


def _local_part(request: Request, field: str, splits: list[str | None]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    q: Any = request.q
    tensor: Any = tensor_field(request, field)
    mesh = q.device_mesh
    wanted = _placements(tensor.shape, _AXES[field], splits)
    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate() for _ in splits], run_check=False)
    if request.k_new is not None and field in ("k", "v") and list(tensor.placements) != wanted:
        raise Problem(
            f"the {spelling(field)} cache has the placements {tuple(tensor.placements)}, "
            f"but appending to it in place needs {tuple(wanted)}",
            fix="shard q and the cache alike, over the heads or the batch",
        )
    # Where the work is split and the tensor is not, each rank has a part of its gradient.
    gradient = [
        Partial() if split is not None and placement.is_replicate() else placement
        for split, placement in zip(splits, wanted, strict=True)
    ]
    local: Tensor = tensor.redistribute(mesh, wanted).to_local(grad_placements=gradient)
    return local


def _joined(
    local: Tensor, shape: tuple[int, ...], axes: _Axes, mesh: Any, splits: list[str | None]
) -> Tensor:
    from torch.distributed.tensor import DTensor

    strides = torch.empty(shape, device="meta").stride()
    placements = _placements(shape, axes, splits)
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
    )


def _shard_number(mesh: Any, splits: list[str | None]) -> int:
    """Ranks that share a seed must still drop different weights in different heads."""
    number = 0
    for mesh_axis, split in enumerate(splits):
        if split is not None:
            number = number * mesh.size(mesh_axis) + mesh.get_local_rank(mesh_axis)
    return number
