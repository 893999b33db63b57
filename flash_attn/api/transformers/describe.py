"""The mask function: turns what transformers knows of a mask into a `Mask`, once for all layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from flash_attn.api.transformers.mask import Band, Mask
from flash_attn.api.transformers.rules import Rule, rule_of
from flash_attn.dispatch.tracing import in_any_mode

_Description = tuple[Band, dict[str, Tensor]]


def describe_mask(**given: Any) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and acts as its result."""
    if "q_length" not in given:  # older releases of transformers give the queries' positions
        positions = given["cache_position"]
        is_whole = positions.shape[0] == given["kv_length"] and not given.get("kv_offset")
        given |= {"q_length": positions.shape[0], "q_offset": 0 if is_whole else positions[0]}
        given["device"] = positions.device
    rule = rule_of(given.get("mask_function", masking_utils.causal_mask_function))
    description = None if rule is None else _describe(rule, **given)
    if description is None:
        given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        keep = masking_utils.sdpa_mask(**given)
        assert keep is not None
        description = Band(), {"keep": keep}
    band, parts = description
    if not parts and band == Band() and given.get("allow_is_bidirectional_skip"):
        return None
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    device = torch.empty(0, device=given.get("device", "cpu")).device
    return Mask(shape, given.get("dtype", torch.float32), device, tuple(band), parts)


def _describe(
    rule: Rule,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **_others: Any,
) -> _Description | None:
    """None if only a quadratic mask can say it."""
    band = Band(rule.left, rule.right, rule.chunk)
    if isinstance(kv_offset, Tensor) or (rule.chunk and kv_offset != 0):
        return None
    # The last query's diagonal is the last of so many keys. A static cache has room for more.
    end = kv_length if band == Band() else q_offset + (q_length - kv_offset)
    filled = None
    if isinstance(end, Tensor) or end != kv_length:
        if rule.right != 0 or not (isinstance(end, Tensor) or 0 < end < kv_length):
            return None
        filled = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end)
    is_square = filled is None and q_length == kv_length

    if rule.documents is not None:
        if attention_mask is not None or rule.chunk or not is_square or _is_capturing(device):
            return None
        return band, {"offsets": _offsets(rule.documents)}
    if attention_mask is None:
        return band, {} if filled is None else {"used": filled}
    if attention_mask.ndim != 2 or attention_mask.shape[0] != batch_size:
        return None

    keep = attention_mask.bool()
    if kv_offset or keep.shape[1] > kv_length:
        keep = keep[:, kv_offset : kv_offset + kv_length]
    if keep.shape[1] < kv_length:
        keep = pad(keep, (0, kv_length - keep.shape[1]))
    # Where these allow a mask to be skipped, transformers' own mask function reads the padding too.
    may_read = allow_is_causal_skip or allow_is_bidirectional_skip
    may_read = may_read and not (in_any_mode() or _is_capturing(device))
    describe = _after_reading if may_read else _without_reading
    return describe(band, keep, filled, is_square)


def _is_capturing(device: torch.device | str) -> bool:
    on_gpu = torch.device(device).type == "cuda" and not torch.compiler.is_compiling()
    return on_gpu and torch.cuda.is_current_stream_capturing()


def _offsets(documents: Tensor) -> Tensor:
    """Their number goes to the host. In eager mode, transformers has just waited for the GPU."""
    starts = pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True)
    return pad(starts.flatten().nonzero().flatten().int(), (0, 1), value=starts.numel())


def _extents(keep: Tensor, filled: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each sequence's real keys, the end of the last, and their number."""
    place = torch.arange(1, keep.shape[1] + 1, device=keep.device, dtype=torch.int32)
    if filled is not None:
        keep = keep & (place <= filled[:, None])
    start = keep.max(1).indices.int()
    return start, (keep * place).amax(1), keep.sum(1, dtype=torch.int32)


def _masked(keep: Tensor, filled: Tensor | None) -> dict[str, Tensor]:
    parts = {"keep": keep[:, None, None]}
    return parts if filled is None else parts | {"filled": filled}


def _after_reading(
    band: Band, keep: Tensor, filled: Tensor | None, is_square: bool
) -> _Description | None:
    """One call, by lengths unless the padding has holes or lies on both sides of a band."""
    # One launch would take the host as long as this copy, and the search needs eight.
    limit = keep.shape[1] if filled is None else int(filled[0])
    rows = [row.tobytes() for row in keep.cpu().numpy()[:, :limit]]
    starts, ends = [max(row.find(1), 0) for row in rows], [row.rfind(1) + 1 for row in rows]
    has_holes = any(row.find(0, a, b) >= 0 for row, a, b in zip(rows, starts, ends, strict=True))
    on_left, on_right = any(starts), min(ends, default=limit) < limit
    # A band's diagonal ends at the last key in use, unless it starts at the top left.
    top_left = on_right and band != Band()
    if has_holes or (top_left and (on_left or not is_square)):
        return None if band.chunk and on_left else (band, _masked(keep, filled))
    lengths = partial(torch.tensor, dtype=torch.int32, device=keep.device)
    parts = {"leftpad": lengths(starts)} if on_left else {}
    if on_right or filled is not None:
        parts["used"] = lengths(ends)
    return band._replace(top_left=top_left), parts


def _without_reading(
    band: Band, keep: Tensor, filled: Tensor | None, is_square: bool
) -> _Description | None:
    """Two calls, of which the device chooses one for each sequence."""
    if band.chunk:
        return None
    start, end, count = _extents(keep, filled)
    limit = torch.full_like(end, keep.shape[1]) if filled is None else filled
    regular = end - start == count
    top_left = is_square and band != Band()  # as in training, whose padding is on the right
    if top_left:
        regular = regular & (start == 0)
    elif band != Band():
        regular = regular & (end == limit)
    parts = _masked(keep, limit * ~regular) | {"used": end * regular}
    if not top_left:
        parts["leftpad"] = start * regular
    return band._replace(top_left=top_left), parts
