"""The mask that a model gets: a description for our kernels, and eager attention's for all else."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn.core.torch_compat import aliases_argument, new_wrapper

_aten = torch.ops.aten


class Band(NamedTuple):
    """Fields of a `Request`."""

    left: int = -1
    right: int = -1
    chunk: int = 0
    top_left: bool = False  # for the call by lengths only


# A mask makes one call or two. In the first, lengths say all; it is absent if only `keep` is given:
#   leftpad, used   (batch) where each sequence's keys start and end
#   offsets         (documents + 1) where each starts, with the batch's rows end to end
# The second has a boolean mask, and is absent without one:
#   keep            broadcasts to (batch, 1, queries, keys)
#   filled          (batch) where the keys end
# With two, each sequence has its keys in one of them and none in the other, so the outputs add up.
# An indexer's mask has one other part and no more:
#   chosen          (batch, 1, queries, n) the keys that each query sees
_PARTS = ("leftpad", "used", "offsets", "keep", "filled", "chosen")


def document_of_each_row(offsets: Tensor, batch: int, length: int) -> Tensor:
    """(batch, 1, 1, length) numbers."""
    rows = torch.arange(batch * length, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets, rows, right=True).view(batch, 1, 1, length)


def named_keys(entries: Tensor, size: int, keys: int) -> Tensor:
    """(..., keys) flags from (..., n) blocks of keys. An entry that is out of range names none."""
    count = (keys + size - 1) // size
    entries = entries.long().where((entries >= 0) & (entries < count), count)
    named = entries.new_zeros((*entries.shape[:-1], count + 1), dtype=torch.bool)
    return named.scatter(-1, entries, True).repeat_interleave(size, -1)[..., :keys]


def at(by_key: Tensor, keys: Tensor | None) -> Tensor:
    """A tensor's values at some (batch, heads, queries, n) keys, or else at all."""
    return by_key if keys is None else by_key.expand(*keys.shape[:3], -1).gather(3, keys)


class Mask(Tensor):
    """Acts as the (batch, 1, queries, keys) float mask, which is made only if something uses it."""

    band: Band
    leftpad: Tensor | None
    used: Tensor | None
    offsets: Tensor | None
    keep: Tensor | None
    filled: Tensor | None
    chosen: Tensor | None
    # Gains the float mask once anything could have written to it. The description is then void.
    exposed: list[Tensor]
    repeatable: Any  # what `attention.py` has worked out for the layers after the first

    __torch_function__ = torch.nn.Parameter.__torch_function__  # which is none

    @staticmethod
    def __new__(
        cls: type["Mask"],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        *_description: Any,
    ) -> "Mask":
        mask: Mask = new_wrapper(cls, shape, dtype, device)
        return mask

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        band: tuple[Any, ...],
        parts: dict[str, Tensor],
    ) -> None:
        self.band, self.exposed = Band(*band), []
        self.repeatable = None
        for name in _PARTS:
            setattr(self, name, parts.get(name))

    @property
    def is_described(self) -> bool:
        return not self.exposed

    @property
    def is_only_band(self) -> bool:
        return not self._parts()

    def visible(self, some: Tensor | None = None) -> Tensor:
        """True where a query sees a key. It broadcasts to the mask's shape, or to `some` keys."""
        if self.chosen is not None:
            return at(named_keys(self.chosen, 1, self.shape[3]), some)
        if self.keep is None:
            return self._visible_by_lengths(some)
        if self.band == Band() and self.filled is None:
            return at(self.keep, some)
        masked = at(self.keep, some) & self._in_band(some, None, self.filled, top_left=False)
        return masked if self.used is None else masked | self._visible_by_lengths(some)

    def _visible_by_lengths(self, some: Tensor | None) -> Tensor:
        seen = self._in_band(some, self.leftpad, self.used, self.band.top_left)
        if self.offsets is None:
            return seen
        documents = document_of_each_row(self.offsets, self.shape[0], self.shape[2])
        return seen & (at(documents, some) == documents.mT)

    def _in_band(
        self, some: Tensor | None, start: Tensor | None, end: Tensor | None, top_left: bool
    ) -> Tensor:
        _, _, queries, keys = self.shape
        left, right, chunk, _ = self.band
        key = torch.arange(keys, device=self.device).view(1, 1, 1, keys) if some is None else some
        last = keys if end is None else end.view(-1, 1, 1, 1)
        seen = key < last
        if start is not None:
            seen = seen & (key >= start.view(-1, 1, 1, 1))
        diagonal = torch.arange(queries, device=self.device)[:, None]
        if not top_left:
            diagonal = diagonal + (last - queries)
        if left >= 0:
            seen = seen & (key >= diagonal - left)
        if right >= 0:
            seen = seen & (key <= diagonal + right)
        if chunk:
            first = 0 if start is None else start.view(-1, 1, 1, 1)
            seen = seen & ((key - first) // chunk == (diagonal - first) // chunk)
        return seen

    def _as_floats(self, may_be_written: bool) -> Tensor:
        if self.exposed:
            return self.exposed[0]
        floats = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        floats = floats.masked_fill(~self.visible(), torch.finfo(self.dtype).min)
        if may_be_written:
            self.exposed.append(floats)
        return floats

    def _parts(self) -> dict[str, Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def _moved(self, device: torch.device) -> "Mask":
        parts = {name: part.to(device) for name, part in self._parts().items()}
        return Mask(self.shape, self.dtype, device, self.band, parts)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, first = options or {}, arguments[0]
        if isinstance(first, Mask) and first.is_described:
            # Checkpointing detaches a layer's inputs, and a model on several GPUs moves them.
            if operator in (_aten.detach.default, _aten.alias.default):
                alias = first._moved(first.device)
                alias.exposed = first.exposed
                return alias
            if operator is _aten._to_copy.default and options.get("dtype") in (None, first.dtype):
                return first._moved(options.get("device") or first.device)
        aliases = aliases_argument(operator)

        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return [plain(item) for item in value]
            return value._as_floats(aliases) if isinstance(value, Mask) else value

        return operator(*plain(arguments), **{name: plain(x) for name, x in options.items()})

    # With these two, the compiler takes a mask as an input, or makes one inside its graph.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return list(self._parts()), (tuple(self.band), self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], constants: tuple[Any, ...], shape: Any, _strides: Any
    ) -> "Mask":
        band, dtype, device = constants
        return Mask(shape, dtype, device, band, parts)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mask({tuple(self.shape)}, {self.band}, with {list(self._parts())})"
