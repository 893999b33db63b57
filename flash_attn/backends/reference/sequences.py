"""Where each sequence lies in a request's tensors. Whatever the lengths hold, it is inside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from flash_attn.backends.interface import is_invariant
from flash_attn.backends.layout import indexable
from flash_attn.core.request import Request, Sizes


@dataclass(frozen=True)
class Span:
    """Some rows of some entries of a tensor's batch axis, or of a packed tensor."""

    entries: slice | None
    rows: range

    def of(self, tensor: Tensor) -> Tensor:
        """A (sequences, rows, ...) view."""
        return tensor[self.entries, self.rows.start : self.rows.stop]


@dataclass(frozen=True)
class PagedSpan:
    """Some rows of one sequence in a paged cache."""

    pages: Tensor
    rows: range

    def of(self, tensor: Tensor) -> Tensor:
        """A (1, rows, ...) copy. Lost rows are zero, as a NaN would outlive a weight of 0."""
        pages, rows = self._places(tensor)
        nearest = pages.clamp(0, len(tensor) - 1)
        copy = indexable(tensor)[nearest, rows]
        return copy.masked_fill_((pages != nearest)[:, None, None], 0)[None].view(tensor.dtype)

    def lost(self, cache: Tensor) -> Tensor:
        """For each row, whether the table gives it a page that does not exist."""
        pages, _ = self._places(cache)
        return (pages < 0) | (pages >= len(cache))

    def _places(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.rows.start + torch.arange(len(self.rows), device=cache.device)
        return self.pages[rows // cache.shape[1]], rows % cache.shape[1]


@dataclass(frozen=True)
class Group:
    """Sequences that have the same lengths, and so are computed together."""

    sequences: slice
    queries: Span
    keys: Span | PagedSpan
    missing: int = 0  # keys after those, which the caller counts but the cache has no room for


def groups(request: Request, sizes: Sizes) -> Iterator[Group]:
    """Every sequence that has both queries and keys, missing ones included."""
    if not (request.q.numel() and request.k.numel()):
        return
    lengths = (request.cu_seqlens_q, request.cu_seqlens_k, request.seqused_q, request.seqused_k)
    places = (request.leftpad_k, request.batch_index, request.page_table)
    # A batched product may sum in another order than a single one.
    if not is_invariant(request) and all(tensor is None for tensor in (*lengths, *places)):
        every = slice(0, sizes.batch)
        yield Group(every, Span(every, range(sizes.q_rows)), Span(every, range(sizes.k_rows)))
        return
    queries = spans(request.cu_seqlens_q, sizes.batch, sizes.q_rows)
    added = [len(span.rows) for span in new_spans(request, sizes)]
    used_q = listed(request.seqused_q, sizes.batch, default=sizes.q_rows)
    pads = listed(request.leftpad_k, sizes.batch, default=0)
    used_k = key_lengths(request, sizes)
    for index, room in enumerate(key_rooms(request, sizes)):
        q_rows, used = queries[index].rows[: max(used_q[index], 0)], used_k[index]
        if used < 0 or not q_rows:
            continue
        length = used + added[index]
        end = min(length, len(room.rows))
        if isinstance(room, PagedSpan):
            end = _end_of_pages(room.pages, sizes, used, end)
        keys = replace(room, rows=room.rows[max(pads[index], 0) : end])
        if keys.rows or length > end:
            own = replace(queries[index], rows=q_rows)
            yield Group(slice(index, index + 1), own, keys, missing=length - end)


def key_lengths(request: Request, sizes: Sizes) -> list[int]:
    """Before any append. That of a padded sequence is negative."""
    if request.seqused_k is not None:
        lengths: list[int] = request.seqused_k.tolist()
    elif request.page_table is None:
        lengths = [
            len(span.rows) for span in spans(request.cu_seqlens_k, sizes.batch, sizes.k_rows)
        ]
    elif request.cu_seqlens_k is not None:
        lengths = [end - start for start, end in pairwise(_rising(request.cu_seqlens_k))]
    else:
        lengths = [request.page_table.shape[1] * sizes.k_rows] * sizes.batch
    entries = listed(request.batch_index, sizes.batch, default=0)
    return [-1 if entry < 0 else length for entry, length in zip(entries, lengths, strict=True)]


def _end_of_pages(pages: Tensor, sizes: Sizes, begin: int, end: int) -> int:
    """Where the rows [begin, end) stop having pages. Those that a sequence lacks end its table."""
    while end > begin and not 0 <= pages[(end - 1) // sizes.k_rows] < sizes.k_batches:
        end = max((end - 1) // sizes.k_rows * sizes.k_rows, begin)
    return end


def listed(values: Tensor | None, batch: int, default: int) -> list[int]:
    """One number for each sequence."""
    return [default] * batch if values is None else values.tolist()


def spans(cu_seqlens: Tensor | None, batch: int, rows: int) -> list[Span]:
    """All rows of each sequence of a tensor whose row axis has this extent."""
    if cu_seqlens is None:
        return [Span(slice(index, index + 1), range(rows)) for index in range(batch)]
    return [Span(None, range(*ends)) for ends in pairwise(_rising(cu_seqlens.clamp(0, rows)))]


def _rising(offsets: Tensor) -> list[int]:
    """A fixed-size buffer of offsets may end in zeros or -1, which are empty sequences."""
    return list(accumulate(offsets.tolist(), max))


def new_spans(request: Request, sizes: Sizes) -> list[Span]:
    """The rows of k_new and v_new that each sequence appends."""
    if request.k_new is None:
        return spans(None, sizes.batch, 0)
    return spans(request.cu_seqlens_new, sizes.batch, request.k_new.shape[-3])


def key_rooms(request: Request, sizes: Sizes) -> Sequence[Span | PagedSpan]:
    """The rows of k and v that each sequence may use."""
    if request.page_table is not None:
        room = range(request.page_table.shape[1] * sizes.k_rows)
        return [PagedSpan(pages, room) for pages in request.page_table]
    if request.batch_index is not None:
        every, none = spans(None, sizes.k_batches, sizes.k_rows), Span(slice(1), range(0))
        return [every[i] if 0 <= i < len(every) else none for i in request.batch_index.tolist()]
    return spans(request.cu_seqlens_k, sizes.batch, sizes.k_rows)
