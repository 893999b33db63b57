"""Runs a request on real tensors: check it, allocate the results, let a backend fill them.

The checks convert some arguments, such as int64 lengths. Only a request that needs no conversion
is remembered; any other is converted and then looked up again.
"""

from collections.abc import Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, empty_like

from flash_attn.backends import reference
from flash_attn.backends.interface import Backend, Replay
from flash_attn.backends.selection import select
from flash_attn.core.checks import check, check_backprop, lse_shape
from flash_attn.core.request import (
    BACKWARD_OPERANDS,
    OPTION_FIELDS,
    Backprop,
    Operands,
    Request,
    Sizes,
    backprop_tensors,
    options_of,
    tensors_of,
)
from flash_attn.core.torch_compat import in_deterministic_mode, quick_allocator
from flash_attn.dispatch import repeats
from flash_attn.dispatch.repeats import Allocator, Form, Repeat

_FP8 = torch.float8_e4m3fn
_PLAIN_TYPES = frozenset({int, float, bool, type(None)})


def forward(request: Request, wants_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    """The output, and the LSE if it is wanted."""
    return run_forward(request, wants_lse)[:2]


def run_forward(request: Request, wants_lse: bool = True) -> tuple[Tensor, Any, Form | None]:
    """The same, and the call's form if it was remembered."""
    if request.deterministic or in_deterministic_mode():
        request.splits = 1  # which asks for batch invariance
    signature, known = repeats.look_up(request, wants_lse)
    if known is not None:
        out = known.new_result()
        lse = known.new_lse and known.new_lse()
        if known.replay(known.form.tensors_of(request) + (out, lse)):  # noqa: RUF005 (it is faster)
            return out, lse, known.form

    given, unwrapped = tensors_of(request), _unwrap_options(request)
    sizes = check(request)
    if unwrapped or not all(map(is_, given, tensors_of(request))):
        return run_forward(request, wants_lse)
    with torch.no_grad():
        out, lse = _new_results(request, sizes, wants_lse)
        replay = _backend(request, sizes).forward(request, sizes, out, lse)
    if replay is None:
        return out, lse, None
    is_partial = request.seqused_q is not None
    outs = allocator(out, 0 if is_partial else None)
    lses = None if lse is None else allocator(lse, request.blind_lse if is_partial else None)
    repeats.remember(signature, request, known := Repeat(sizes, Form(request), replay, outs, lses))
    return out, lse, known.form


def allocator(result: Tensor, fill: float | None = None) -> Allocator:
    """The quickest way to more tensors like `result`, which has no gaps.

    With `fill`, it must be contiguous.
    """
    shape, dtype, device = tuple(result.shape), result.dtype, result.device
    if fill is not None:
        return partial(torch.full, shape, fill, dtype=dtype, device=device)
    return quick_allocator(shape, result.stride(), dtype, device)


def backward(request: Request, backprop: Backprop) -> Tensor:
    """Fill the gradients. Returns delta = sum(dout * out) - dlse, laid out as the LSE."""
    return run_backward(request, backprop)[0]


def run_backward(request: Request, backprop: Backprop) -> tuple[Tensor, Replay | None]:
    """The same, and the replay that served these very operands, zeroing included."""
    if in_deterministic_mode():
        request.deterministic = True
    own = backprop_tensors(backprop)
    variant = repeats.layouts(*own), backprop.is_new, backprop.wants_delta
    signature, known = repeats.look_up(request, variant)
    if known is not None:
        delta = known.new_result()
        if known.replay((*known.form.tensors_of(request), *own, delta)):
            return delta, known.replay

    given, unwrapped = tensors_of(request) + own, _unwrap_options(request)
    sizes = check(request)
    check_backprop(request, sizes, backprop)
    if unwrapped or not all(map(is_, given, tensors_of(request) + backprop_tensors(backprop))):
        return backward(request, backprop), None
    delta, skipped = empty_like(backprop.lse), _partly_written(request, backprop)
    _zero(skipped, (*own, delta))
    if replay := _backend(request, sizes).backward(request, sizes, backprop, delta):
        replay = partial(_zero_and_replay, skipped, replay) if skipped else replay
        repeats.remember(signature, request, Repeat(sizes, Form(request), replay, allocator(delta)))
    return delta, replay


def new_out(request: Request, sizes: Sizes) -> Tensor:
    """An uninitialised, contiguous output."""
    q = request.q
    dtype = q.dtype
    if sizes.value_dim == sizes.head_dim and dtype is not _FP8:  # quicker than new_empty
        return empty_like(q, memory_format=torch.contiguous_format)
    shape = (*q.shape[:-1], sizes.value_dim)
    return q.new_empty(shape, dtype=torch.bfloat16 if dtype is _FP8 else dtype)


def new_lse(request: Request, sizes: Sizes) -> Tensor:
    """An uninitialised LSE."""
    return request.q.new_empty(*lse_shape(request, sizes), dtype=torch.float32)


def _new_results(request: Request, sizes: Sizes, wants_lse: bool) -> tuple[Tensor, Tensor | None]:
    out = new_out(request, sizes)
    lse = new_lse(request, sizes) if wants_lse else None
    if request.seqused_q is not None:  # backends skip the rows that it leaves out
        out.zero_()
        if lse is not None:
            lse.fill_(request.blind_lse)
    return out, lse


def _partly_written(request: Request, backprop: Backprop) -> list[int]:
    """Where those results stand among a backward pass's operands, counted from the end."""
    names = ["dq"] if request.seqused_q is not None else []
    if names and backprop.wants_delta:
        names.append("delta")
    if names and request.qv is not None:
        names.append("dqv")
    if request.seqused_k is not None or request.leftpad_k is not None:
        names += "dk", "dv"
    return [BACKWARD_OPERANDS.index(name) - len(BACKWARD_OPERANDS) for name in names]


def _zero(places: list[int], operands: Sequence[Any]) -> None:
    for place in places:
        operands[place].zero_()


def _zero_and_replay(places: list[int], replay: Replay, operands: Operands) -> bool:
    _zero(places, operands)
    return replay(operands)


def _unwrap_options(request: Request) -> bool:
    """Take numbers out of tensors and arrays, which may change in place. True if any."""
    options = options_of(request)
    if _PLAIN_TYPES.issuperset(map(type, options)):
        return False
    pairs = zip(OPTION_FIELDS, options, strict=True)
    wrapped = [(field, value) for field, value in pairs if hasattr(value, "item")]
    for field, value in wrapped:
        setattr(request, field, value.item())
    return bool(wrapped)


def _backend(request: Request, sizes: Sizes) -> Backend:
    backend = select(request.q.device, request.q.dtype)
    backend.FEATURES.check(request, sizes)
    if all((sizes.batch, sizes.heads, sizes.q_rows, sizes.k_rows, sizes.k_batches, sizes.max_k)):
        return backend
    return reference  # nothing to multiply, so the kernels need not handle empty tensors
