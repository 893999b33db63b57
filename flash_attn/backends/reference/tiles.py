"""The scores of one group of sequences, a tile at a time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn.backends.interface import is_invariant
from flash_attn.backends.reference import dropout
from flash_attn.backends.reference.block_mask import BlockMask
from flash_attn.backends.reference.indices import ChosenKeys
from flash_attn.backends.reference.sequences import Group, PagedSpan
from flash_attn.core.request import Request, Sizes

_TILE = 256  # queries, and keys


def _blocks(start: int, stop: int) -> Iterator[slice]:
    """The range, cut at the multiples of a tile."""
    firsts = range(start - start % _TILE, stop, _TILE) if start < stop else ()
    return (slice(max(first, start), min(first + _TILE, stop)) for first in firsts)


def _framed(part: Tensor, axis: int, first: int = 0) -> Tensor:
    """A part of a tile among zeros. The order of a product's sums depends on its shape."""
    before = first % _TILE
    return F.pad(part, (0, 0) * (-1 - axis) + (before, _TILE - before - part.shape[axis]))


class Tiles:
    """Tensors here are fp32 with axes (sequence, KV head, head of its group, row, dim or key)."""

    def __init__(self, request: Request, sizes: Sizes, group: Group) -> None:
        self._request, self._sizes, self._sequences = request, sizes, group.sequences
        self.q = self._operand(group.queries.of(request.q), request.q_descale)
        self.k = self._operand(group.keys.of(request.k), request.k_descale)
        self.v = self._operand(group.keys.of(request.v), request.v_descale)
        self.qv = None if request.qv is None else self._operand(group.queries.of(request.qv), None)
        self._first_key = group.keys.rows.start  # in a cache, the left pad
        has_mask = request.mask_by_query is not None
        self._mask = BlockMask(request, sizes, group.sequences) if has_mask else None
        self._chosen = None if request.indices is None else ChosenKeys(request, group)
        self._queries, self._keys = len(group.queries.rows), len(group.keys.rows)
        self._missing = group.missing
        self._lost = group.keys.lost(request.k) if isinstance(group.keys, PagedSpan) else None
        self._shift = 0 if request.top_left else self._keys + group.missing - self._queries
        # Bounded sides are capped, so that a window of sys.maxsize cannot overflow.
        reach = self._queries + self._keys + group.missing
        self._left, self._right = (
            reach if side < 0 else min(side, reach)
            for side in (request.window_left, request.window_right)
        )

    def split_heads(self, tensor: Tensor) -> Tensor:
        """A view of (sequence, row, head, ...) with this class's axes."""
        return tensor.unflatten(2, (self._sizes.kv_heads, -1)).movedim(1, 3)

    def query_blocks(self) -> Iterator[slice]:
        """The rows of each tile."""
        return _blocks(0, self._queries)

    def key_blocks(self, rows: slice) -> Iterator[slice]:
        """The columns of these rows' tiles. Keys that no row sees may lie on freed pages."""
        shift, chunk = self._shift, self._request.chunk
        top, bottom = rows.start + shift, rows.stop - 1 + shift
        first, end = top - self._left, bottom + self._right + 1
        if chunk > 0:
            first, end = max(first, top // chunk * chunk), min(end, (bottom // chunk + 1) * chunk)
        mask = self._mask or self._chosen
        for columns in _blocks(max(first, 0), min(end, self._keys)):
            if mask is None or not mask.hides_all(rows, columns):
                yield columns

    def sees_missing_keys(self, rows: slice) -> Tensor:
        """Of each row, as a column."""
        diagonal, chunk = self._indices(rows)[:, None] + self._shift, self._request.chunk
        end = diagonal + self._right + 1
        if chunk > 0:
            end = end.minimum((diagonal // chunk + 1) * chunk)
        return (end > self._keys) & (self._missing > 0)

    def sums(self, weights: Tensor, columns: slice) -> Tensor:
        """Of each row of a tile."""
        whole = _framed(weights, -1, columns.start) if is_invariant(self._request) else weights
        return whole.sum(-1, keepdim=True)

    def weigh(self, weights: Tensor, columns: slice) -> Tensor:
        """The product of a tile's weights with the values of its keys."""
        values = self.v[..., columns, :]
        if not is_invariant(self._request):
            return weights @ values
        whole = _framed(_framed(weights, -2), -1, columns.start) @ _framed(
            values, -2, columns.start
        )
        return whole[..., : weights.shape[-2], :]

    def logits(self, rows: slice, columns: slice) -> Tensor:
        """Scaled and capped products."""
        products = self._products(self.q[..., rows, :], self.k[..., columns, :])
        if self.qv is not None:
            products += self._products(self.qv[..., rows, :], self.v[..., columns, :])
        logits, softcap = products * self._sizes.scale, self._request.softcap
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    def scores(self, logits: Tensor, rows: slice, columns: slice) -> Tensor:
        """The logits with ALiBi and the bias, -inf if hidden, and NaN on a lost page."""
        request = self._request
        diagonal = self._indices(rows)[:, None] + self._shift
        key = self._indices(columns)
        ahead = key - diagonal
        if request.alibi_slopes is not None:
            slopes = request.alibi_slopes.expand(self._sizes.batch, -1)[self._sequences]
            logits = logits - self._per_head(slopes) * ahead.abs()
        hidden = (ahead < -self._left) | (ahead > self._right)
        if request.chunk > 0:
            hidden |= key // request.chunk != diagonal // request.chunk
        if self._mask is not None:
            kept = self._mask.kept(self._indices(rows)[:, None], key)
            hidden = hidden | ~self._split_head_axis(kept)
        if self._chosen is not None:
            hidden = hidden | ~self._split_head_axis(self._chosen.kept(rows, columns))
        if request.bias is not None:
            bias = self.part_of(request.bias, rows, columns)
            if bias.dtype == torch.bool:
                hidden = hidden | ~bias
            else:
                logits = logits + bias
        if self._lost is not None:
            logits = logits.masked_fill(self._lost[columns] & (logits > -math.inf), math.nan)
        return logits.masked_fill(hidden, -math.inf)

    def part_of(self, bias: Tensor, rows: slice, columns: slice) -> Tensor:
        """A tile's view of the bias or its gradient. Axes that are broadcast keep the extent 1."""
        bias = bias[(None,) * (4 - bias.dim())]
        keys = slice(columns.start + self._first_key, columns.stop + self._first_key)
        parts = zip(bias.shape, (self._sequences, slice(None), rows, keys), strict=True)
        return self._split_head_axis(bias[tuple(part if n > 1 else slice(1) for n, part in parts)])

    def kept(self, rows: slice, columns: slice) -> Tensor:
        """Which weights dropout keeps."""
        request, heads = self._request, self._sizes.heads
        assert request.rng_state is not None
        head = self._indices(slice(self._sequences.start * heads, self._sequences.stop * heads))
        query, key = self._indices(rows)[:, None], self._indices(columns)
        head = self._per_head(head.view(-1, heads))
        return dropout.kept(request.dropout, request.rng_state, head, query, key)

    def drop(self, tile: Tensor, rows: slice, columns: slice) -> Tensor:
        """The tile after dropout."""
        share = self._request.dropout
        return tile * self.kept(rows, columns) / (1 - share) if share else tile

    def _products(self, queries: Tensor, keys: Tensor) -> Tensor:
        if not is_invariant(self._request):
            return queries @ keys.mT
        whole = _framed(queries, -2) @ _framed(keys, -2).mT
        return whole[..., : queries.shape[-2], : keys.shape[-2]]

    def _operand(self, tensor: Tensor, descale: Tensor | None) -> Tensor:
        # Always a copy: the order of a product's sums may depend on its operands' alignment.
        tensor = self.split_heads(tensor).to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )
        if descale is None:
            return tensor
        descale = descale.expand(self._sizes.batch, self._sizes.kv_heads)
        return tensor * self._per_head(descale[self._sequences])

    def _split_head_axis(self, tile: Tensor) -> Tensor:
        return tile.unflatten(1, (self._sizes.kv_heads if tile.shape[1] > 1 else 1, -1))

    def _per_head(self, values: Tensor) -> Tensor:
        return values.unflatten(1, (self._sizes.kv_heads, -1))[..., None, None]

    def _indices(self, block: slice) -> Tensor:
        return torch.arange(block.start, block.stop, device=self.q.device)
