"""Where a sequence's rows lie in dense, packed and paged tensors.

All lengths, offsets and pages pass through here and are clamped, so wrong ones cannot lead outside
a tensor. A packed axis has two more sequences than the batch, -1 and `batch`: the rows before the
first offset and after the last. They attend to nothing, so the ordinary path writes their zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.memory import Place, present, read

MAX_ROWS = tl.constexpr(2**30 - 1024)  # so that a position plus a window's side fits 32 bits
_SCANNED_PAGES = tl.constexpr(1024)  # in one step


class Axis(NamedTuple):
    """A tensor's row axis."""

    rows: tl.tensor  # its extent; of a paged cache, the rows that a sequence's pages hold
    offsets: tl.tensor  # (batch + 1), if it is packed
    used: tl.tensor  # (batch) rows in use, if not all are


class Pages(NamedTuple):
    table: tl.tensor
    table_stride: tl.tensor
    size: tl.tensor


class Layout(NamedTuple):
    """The sequences and heads of a call."""

    batch: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor  # query heads to a KV head
    queries: Axis
    keys: Axis
    appended: Axis
    leftpad: tl.tensor
    cache_index: tl.tensor
    cache_entries: tl.tensor  # extent of the keys' first axis
    pages: Pages | None


class Span(NamedTuple):
    """Rows [start, start + length) of one entry of a tensor, or of one row of a page table."""

    entry: tl.tensor
    start: tl.tensor
    length: tl.tensor


class Sequence(NamedTuple):
    number: tl.tensor
    real: tl.tensor  # false for the two that a packed axis adds
    q: Span
    k: Span
    missing: tl.tensor  # keys after those of k, which the caller counts but which have no place


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def packed_start(axis: Axis, number: tl.tensor, batch: tl.tensor) -> tl.tensor:
    beyond = tl.where(number < 0, 0, axis.rows)
    return clamp(read(axis.offsets, number, _is_real(number, batch + 1), beyond), 0, axis.rows)


@triton.jit
def room(axis: Axis, number: tl.tensor, batch: tl.tensor) -> Span:
    """The rows that a sequence has on an axis, used or not."""
    packed = present(axis.offsets)
    start, end = packed_start(axis, number, batch), packed_start(axis, number + 1, batch)
    dense_length = tl.where(_is_real(number, batch), axis.rows, 0)
    return Span(
        tl.where(packed, 0, number),
        tl.where(packed, start, 0),
        tl.where(packed, tl.maximum(end - start, 0), dense_length),
    )


@triton.jit
def key_room(layout: Layout, number: tl.tensor) -> Span:
    """The rows of k and v that a sequence may use."""
    keys, real = layout.keys, _is_real(number, layout.batch)
    if layout.pages is None:
        span = room(keys, number, layout.batch)
        listed = read(layout.cache_index, number, real, span.entry)
        entry = clamp(listed, 0, layout.cache_entries - 1)
        span = Span(entry, span.start, tl.where(entry == listed, span.length, 0))
    else:
        span = Span(number, tl.zeros_like(number), tl.where(real, keys.rows, 0))
    return span


@triton.jit
def find_sequence(layout: Layout, number: tl.tensor) -> Sequence:
    """The rows that take part in attention, those that this call appends included.

    A negative length or cache index marks a padded sequence, which has no keys.
    """
    real = _is_real(number, layout.batch)
    q, k = room(layout.queries, number, layout.batch), key_room(layout, number)
    queries = clamp(read(layout.queries.used, number, real, q.length), 0, q.length)
    used = tl.minimum(read(layout.keys.used, number, real, _given_keys(layout, number)), MAX_ROWS)
    padded = (used < 0) | (read(layout.cache_index, number, real, 0) < 0)
    appended = room(layout.appended, number, layout.batch).length
    length = tl.where(padded, 0, tl.minimum(used + appended, MAX_ROWS))
    end = tl.minimum(length, k.length)
    if layout.pages is not None:
        end = _end_of_pages(layout, k, tl.maximum(used, 0), end)
    pad = clamp(read(layout.leftpad, number, real, 0), 0, end)
    keys = Span(k.entry, k.start + pad, end - pad)
    return Sequence(number, real, Span(q.entry, q.start, queries), keys, length - end)


@triton.jit
def cache_place(
    layout: Layout,
    span: Span,
    keys: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
) -> Place:
    """Where some of a span's keys are stored. A key without a page has no place."""
    rows = span.start + keys
    if layout.pages is None:
        place = Place(span.entry, rows, head, wanted)
    else:
        table_row = layout.pages.table + span.entry.to(tl.int64) * layout.pages.table_stride
        column = rows // layout.pages.size
        listed = tl.load(table_row + column, wanted, 0)
        page = clamp(listed, 0, layout.cache_entries - 1)
        exists = wanted & (page == listed)
        place = Place(page, rows - column * layout.pages.size, head, exists)
    return place


@triton.jit
def first_lost_key(
    pages: Pages, entries: tl.tensor, span: Span, begin: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """The first of these keys whose page is not among the cache's entries, or else MAX_ROWS."""
    table_row = pages.table + span.entry.to(tl.int64) * pages.table_stride
    first = (span.start + begin) // pages.size
    stop = tl.where(begin < end, tl.cdiv(span.start + end, pages.size), first)
    lost = tl.full((_SCANNED_PAGES,), MAX_ROWS, tl.int32)
    for step in range(tl.cdiv(stop - first, _SCANNED_PAGES)):
        columns = first + step * _SCANNED_PAGES + tl.arange(0, _SCANNED_PAGES)
        listed = tl.load(table_row + columns, columns < stop, 0)
        exists = (listed >= 0) & (listed < entries)
        lost = tl.where(exists, lost, tl.minimum(lost, columns * pages.size - span.start))
    return tl.maximum(tl.min(lost), begin)


@triton.jit
def _given_keys(layout: Layout, number: tl.tensor) -> tl.tensor:
    """A sequence's length if `used` is absent. With pages, the offsets give only lengths."""
    keys, real = layout.keys, _is_real(number, layout.batch)
    if layout.pages is None:
        length = room(keys, number, layout.batch).length
    else:
        end = read(keys.offsets, number + 1, real, tl.where(real, keys.rows, 0)).to(tl.int64)
        length = clamp(end - read(keys.offsets, number, real, 0), 0, MAX_ROWS).to(tl.int32)
    return length


@triton.jit
def _end_of_pages(layout: Layout, span: Span, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Where the rows [begin, end) stop having pages. Those that a sequence lacks end its table."""
    lacks = end > begin
    while lacks:
        last = cache_place(layout, span, end - 1, 0, lacks)
        end = tl.where(last.exists, end, tl.maximum(end - 1 - last.row, begin))
        lacks = ~last.exists & (end > begin)
    return end


@triton.jit
def _is_real(number: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return (number >= 0) & (number < batch)
