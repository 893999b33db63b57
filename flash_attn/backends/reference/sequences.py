"""Where each sequence lies in a request's tensors. Whatever the lengths hold, it is inside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from flash_attn.core.request import Request, Sizes


def indexable(tensor: Tensor) -> Tensor:
    """A view that an index tensor may subscript, which FP8 does not allow in every torch."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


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
        """A (1, rows, ...) copy."""
        rows = self.rows.start + torch.arange(len(self.rows), device=tensor.device)
        pages = self.pages[rows // tensor.shape[1]].clamp(0, len(tensor) - 1)
        return indexable(tensor)[pages, rows % tensor.shape[1]][None].view(tensor.dtype)


@dataclass(frozen=True)
class Group:
    """Sequences that have the same lengths, and so are computed together."""

    sequences: slice
    queries: Span
    keys: Span | PagedSpan


def groups(request: Request, sizes: Sizes) -> Iterator[Group]:
    """Every sequence that has both queries and keys."""
    if not (request.q.numel() and request.k.numel()):
        return
    lengths = (request.cu_seqlens_q, request.cu_seqlens_k, request.seqused_q, request.seqused_k)
    places = (request.leftpad_k, request.batch_index, request.page_table)
    # A batched product may sum in another order than a single one, so `splits` at 1 rules it out.
    if request.splits != 1 and all(tensor is None for tensor in (*lengths, *places)):
        every = slice(0, sizes.batch)
        yield Group(every, Span(every, range(sizes.q_rows)), Span(every, range(sizes.k_rows)))
        return
    queries = spans(request.cu_seqlens_q, sizes.batch, sizes.q_rows)
    added = [len(span.rows) for span in new_spans(request, sizes)]
    used_q = listed(request.seqused_q, sizes.batch, default=sizes.q_rows)
    pads = listed(request.leftpad_k, sizes.batch, default=0)
    for index, room in enumerate(key_rooms(request, sizes)):
        end = len(room.rows) if request.seqused_k is None else int(request.seqused_k[index])
        q_rows = queries[index].rows[: max(used_q[index], 0)]
        k_rows = room.rows[max(pads[index], 0) : max(end + added[index], 0)]
        if q_rows and k_rows:
            keys = replace(room, rows=k_rows)
            yield Group(slice(index, index + 1), replace(queries[index], rows=q_rows), keys)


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
        lengths = [len(room)] * sizes.batch
        if request.cu_seqlens_k is not None and request.seqused_k is None:
            lengths = [end - start for start, end in pairwise(_rising(request.cu_seqlens_k))]
        pairs = zip(request.page_table, lengths, strict=True)
        return [PagedSpan(pages, room[:length]) for pages, length in pairs]
    if request.batch_index is not None:
        entries = request.batch_index.clamp(0, sizes.k_batches - 1).tolist()
        return [Span(slice(entry, entry + 1), range(sizes.k_rows)) for entry in entries]
    return spans(request.cu_seqlens_k, sizes.batch, sizes.k_rows)
