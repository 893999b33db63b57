"""Remembers calls, because checking and describing a small one takes longer than launching it.

A model makes the same call in each layer and each step, with only the addresses changed. In eager
decoding the keys also grow with each step, so their length and strides can be changed too.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from flash_attn.backends import selection
from flash_attn.backends.interface import Replay
from flash_attn.core.request import OPTION_FIELDS, TENSOR_FIELDS, Request, Sizes, options_of
from flash_attn.core.stacking import View

Signature = tuple[Hashable, ...]
Allocator = Callable[[], Tensor]


class KnownBackward(NamedTuple):
    """A backward pass that autograd has made before."""

    replay: Replay
    allocators: tuple[Allocator, ...]  # for the gradients of q, k and v, or of their stacks
    unstack: Callable[..., Sequence[Tensor]] | None
    absent: tuple[None, ...]  # the gradients of the other inputs


class Form:
    """A request without its tensors. `views` are of q, k, v and out, if the caller's differ."""

    __slots__ = ("_fields", "_options", "backwards", "tensors_of", "views")

    def __init__(self, request: Request, views: Sequence[View] = ()) -> None:
        self._fields = [name for name in TENSOR_FIELDS if getattr(request, name) is not None]
        self._options = options_of(request)
        self.tensors_of = attrgetter(*self._fields)  # those that are not None, from q, k and v on
        self.views = views
        self.backwards: dict[Hashable, KnownBackward] = {}

    def with_tensors(self, tensors: Sequence[Tensor]) -> Request:
        """The request again, given what `tensors_of` took from it, or the caller's tensors."""
        if self.views:
            tensors = [*map(View.of, self.views, tensors[:3]), *tensors[3:]]
        values: dict[str, Any] = dict(zip(OPTION_FIELDS, self._options, strict=True))
        values.update(zip(self._fields, tensors, strict=True))
        return Request(**values)


@runtime_checkable
class Stretchable(Protocol):
    """A replay that can make another for dense keys and values of another length."""

    def stretched(
        self, rows: int, k_strides: tuple[int, ...], v_strides: tuple[int, ...]
    ) -> Replay | None:
        """None if the kernels cannot address them."""


@dataclass(slots=True)
class Repeat:
    """All the work that two calls of one signature share."""

    sizes: Sizes  # its key lengths may be another call's
    form: Form
    replay: Replay
    new_result: Allocator  # of the output, or of a backward pass's delta
    new_lse: Allocator | None = None


class _Alike(dict[Hashable, Repeat]):
    """Calls that differ only in the shapes and strides of k and v, by those."""

    stretchable: tuple[Repeat, Stretchable] | None = None


CAPACITY = 1024
_repeats: dict[Hashable, _Alike] = {}
_size = 0


def look_up(r: Request, variant: Hashable) -> tuple[Signature, Repeat | None]:
    """A call's signature, which is everything but its addresses, and what is known of it.

    A loop over the fields would take twice as long. A test shows that none is missing.
    """
    q, k, v = r.q, r.k, r.v
    try:
        most = (
            variant, selection.epoch,
            q.shape, q.stride(), q.dtype, q.get_device(), q.is_cuda,
            k.dtype, k.get_device(), v.dtype, v.get_device(),
            r.scale, r.window_left, r.window_right, r.chunk, r.softcap, r.dropout, r.blind_lse,
            r.deterministic, r.splits, r.sm_margin, r.max_seqlen_q, r.max_seqlen_k,
            r.rotary_interleaved, r.top_left, r.index_queries, r.index_keys,
            r.cu_seqlens_q is r.cu_seqlens_k is None or layouts(r.cu_seqlens_q, r.cu_seqlens_k),
            r.seqused_k is r.page_table is None or layouts(r.seqused_k, r.page_table),
            r.k_new is r.v_new is None or layouts(r.k_new, r.v_new),
            r.rotary_cos is r.rotary_sin is None or layouts(r.rotary_cos, r.rotary_sin),
            r.cu_seqlens_new is r.rotary_positions is r.seqused_q is r.leftpad_k is None
            or layouts(r.cu_seqlens_new, r.rotary_positions, r.seqused_q, r.leftpad_k),
            r.alibi_slopes is r.sinks is r.rng_state is r.batch_index is r.bias is r.qv is None
            or layouts(r.alibi_slopes, r.sinks, r.rng_state, r.batch_index, r.bias, r.qv),
            r.q_descale is r.k_descale is r.v_descale is None
            or layouts(r.q_descale, r.k_descale, r.v_descale),
            r.mask_by_query is r.mask_by_key is r.mask_runs is r.mask_bitmaps is None
            or layouts(r.mask_by_query, r.mask_by_key, r.mask_runs, r.mask_bitmaps),
            r.indices is None or layouts(r.indices),
        )  # fmt: skip
        keys = k.shape, v.shape, k.stride(), v.stride()
        if (alike := _repeats.get(most)) is None:
            return (most, keys), None
        return (most, keys), alike.get(keys) or _with_other_keys(alike, keys)
    except (AttributeError, TypeError):  # an argument of the wrong type, which the checks name
        return (), None


def _with_other_keys(alike: _Alike, keys: Any) -> Repeat | None:
    if alike.stretchable is None:
        return None
    (known, replay), (k_shape, v_shape, k_strides, v_strides) = alike.stretchable, keys
    sizes, rows = known.sizes, k_shape[1] if len(k_shape) == 4 else 0
    if (
        not rows
        or k_shape != (sizes.k_batches, rows, sizes.kv_heads, sizes.head_dim)
        or v_shape != (sizes.k_batches, rows, sizes.kv_heads, sizes.value_dim)
        or (stretched := replay.stretched(rows, k_strides, v_strides)) is None
    ):
        return None
    _make_room()
    alike[keys] = repeat = Repeat(sizes, known.form, stretched, known.new_result)
    return repeat


def layouts(*tensors: Tensor | None) -> Signature:
    """Everything about some tensors but their addresses."""
    result: Signature = ()
    for t in tensors:
        result += (None,) if t is None else (t.shape, t.stride(), t.dtype, t.get_device(), type(t))
    return result


def remember(signature: Signature, request: Request, repeat: Repeat) -> None:
    """The signature must hold nothing that can change in place, such as a scale in a tensor."""
    if not signature:
        return
    most: Any = signature[0]
    _make_room()
    alike, replay = _repeats.setdefault(most, _Alike()), repeat.replay
    alike[signature[1]] = repeat
    is_inference = most[0] is False  # no LSE, so no backward pass shares the form
    if is_inference and _keys_have_any_length(request) and isinstance(replay, Stretchable):
        alike.stretchable = repeat, replay


def _keys_have_any_length(r: Request) -> bool:
    """Whether the checks compare that length with nothing."""
    others = r.cu_seqlens_k, r.page_table, r.k_new, r.bias, r.mask_by_query
    return not r.max_seqlen_k and all(other is None for other in others)


def _make_room() -> None:
    global _size
    _size += 1
    if _size > CAPACITY:
        _repeats.clear()
        _size = 1
