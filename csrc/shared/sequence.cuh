// Where a sequence's rows lie in dense, packed and paged tensors. All lengths, offsets and pages
// pass through here and are clamped, so wrong ones cannot lead outside a tensor.
#pragma once

#include "shared/warp.cuh"

namespace fa {

// Rows [start, start + length) of one batch entry of a tensor.
struct Span {
  int batch, start, length;

  FA_DEVICE char* row(const Tensor& tensor, int position, int head) const {
    return tensor.at(batch, start + position, head);
  }
};

// A packed axis has two more sequences than the batch, -1 and `batch`: the rows before the first
// offset and after the last. They attend to nothing, so the ordinary path writes their zeros.
FA_DEVICE bool is_filler(int index, int batch) { return unsigned(index) >= unsigned(batch); }

// The last positive offset before `end`, or 0, where the one at `end` is not positive. Offsets may
// begin with zeros, then they are positive, and a buffer of fixed size may end in zeros or -1. The
// search is linear only in the first zeros of offsets that also have such a tail.
FA_DEVICE int last_positive_offset(const int* offsets, int end, int batch) {
  if (offsets[batch] > 0) return 0;
  int low = 0;
  FA_ROLLED while (low < end && offsets[low] <= 0)++ low;
  if (low == end) return 0;
  FA_ROLLED while (end - low > 1) {
    const int middle = (low + end) / 2;
    const bool positive = offsets[middle] > 0;
    low = positive ? middle : low;
    end = positive ? end : middle;
  }
  return offsets[low];
}

FA_DEVICE int given_offset(const Axis& axis, int index, int batch) {
  return index < 0 ? 0 : index > batch ? axis.rows : axis.offsets[index];
}

FA_DEVICE int packed_start(const Axis& axis, int index, int batch) {
  int offset = given_offset(axis, index, batch);
  if (offset <= 0 && index > 0) [[unlikely]]
    offset = last_positive_offset(axis.offsets, index, batch);
  return clamp(offset, 0, axis.rows);
}

// Of a packed sequence, from -1 to `batch`.
FA_DEVICE Rank rank_of(const Axis& axis, int index, int batch) {
  return axis.ranks ? axis.ranks[index + 1] : Rank{packed_start(axis, index, batch), index + 1};
}

// The room that a sequence has on an axis, used or not.
FA_DEVICE Span room(const Axis& axis, int index, int batch) {
  if (!axis.offsets) [[likely]]
    return is_filler(index, batch) ? Span{} : Span{index, 0, axis.rows};
  int first = given_offset(axis, index, batch);
  const int next = given_offset(axis, index + 1, batch);
  // A sequence in the tail is empty wherever it starts. Only the rows after it need a search.
  if (first <= 0 && index == batch && !axis.ranks) [[unlikely]]
    first = last_positive_offset(axis.offsets, batch, batch);
  const int start = clamp(first, 0, axis.rows);
  return {0, start, max(clamp(next, 0, axis.rows) - start, 0)};
}

FA_DEVICE Span query_span(const Pass& p, int index) {
  Span span = room(p.queries, index, p.batch);
  if (p.queries.used && !is_filler(index, p.batch)) {
    span.length = clamp(p.queries.used[index], 0, span.length);
  }
  return span;
}

struct PagedRow {
  int page, row;
};

// The page is as the table has it, and may not exist.
FA_DEVICE PagedRow look_up_page(const Cache& cache, int table_row, int position) {
  const int entry = cache.page_size.divide(position);
  return {cache.page_table[table_row * cache.page_table_stride + entry],
          position - entry * cache.page_size.value};
}

FA_DEVICE bool has_page(const Cache& cache, int page) {
  return unsigned(page) < unsigned(cache.batches);
}

FA_DEVICE PagedRow readable_page(const Cache& cache, const Span& keys, int key) {
  const PagedRow found = look_up_page(cache, keys.batch, keys.start + key);
  return {clamp(found.page, 0, cache.batches - 1), found.row};
}

// Where the rows [begin, end) stop having pages. Those that a sequence lacks end its table.
FA_DEVICE int end_of_pages(const Cache& cache, int table_row, int begin, int end) {
  FA_ROLLED while (end > begin) {
    const PagedRow last = look_up_page(cache, table_row, end - 1);
    if (has_page(cache, last.page)) break;
    end = max(end - 1 - last.row, begin);
  }
  return end;
}

// Cuts a sequence's room down to its keys. Returns how many more are missing: the caller counts
// them, but they have no place. A negative length or batch index marks padding, which has no keys.
template <bool Cached>
FA_DEVICE int trim_keys(const Pass& p, int index, Span& k) {
  const Cache& cache = p.cache;
  int length = k.length;
  if (p.keys.used) {
    const int used = min(p.keys.used[index], kMaxLength);
    const int appended = Cached ? room(cache.appended, index, p.batch).length : 0;
    length = used < 0 ? 0 : min(used + appended, kMaxLength);
    k.length = min(k.length, length);
    if (Cached && cache.page_table) k.length = end_of_pages(cache, index, max(used, 0), k.length);
  } else if (Cached && cache.page_table && p.keys.offsets) {
    const unsigned given = unsigned(p.keys.offsets[index + 1]) - unsigned(p.keys.offsets[index]);
    length = clamp(int(given), 0, kMaxLength);
    k.length = min(k.length, length);
  }
  if (Cached && cache.batch_index) {
    k.batch = cache.batch_index[index];
    if (k.batch < 0) length = 0;
    if (unsigned(k.batch) >= unsigned(cache.batches)) k = {};
  }
  const int missing = length - k.length;
  const int pad = cache.leftpad ? clamp(cache.leftpad[index], 0, k.length) : 0;
  k = {k.batch, k.start + pad, k.length - pad};
  return missing;
}

// The first diagonal from which a query sees this key, or a later one.
FA_DEVICE int first_to_reach(const Window& window, int key) {
  const int first = key - window.right;
  return window.chunked ? max(first, window.chunk.divide(key) * window.chunk.value) : first;
}

struct Sequence {
  int index;
  Span q, k;     // in a paged cache, k.batch is the row of the table, and k.start counts through it
  int diagonal;  // the key that is level with the first query
  int spoiled = INT32_MAX;  // the first query that would see a missing key
};

// A backward pass has no pages, batch index or append, and learns of missing keys from the LSE.
inline constexpr bool kNoCache = false;

template <bool Cached = true>
FA_DEVICE Sequence find_sequence(const Pass& p, int index) {
  const bool real = !is_filler(index, p.batch);
  Sequence s{index, query_span(p, index)};
  if (Cached && p.cache.page_table) {
    if (real) s.k = {index, 0, p.cache.capacity};
  } else {
    s.k = room(p.keys, index, p.batch);
  }
  const int missing = p.cache.trims && real ? trim_keys<Cached>(p, index, s.k) : 0;
  s.diagonal = p.window.top_left ? 0 : s.k.length + missing - s.q.length;
  if (Cached && missing) [[unlikely]]
    s.spoiled = first_to_reach(p.window, s.k.length) - s.diagonal;
  return s;
}

FA_DEVICE int64_t lse_index(const Pass& p, const Span& q, int position, int head) {
  return (int64_t(q.batch) * p.heads + head) * p.queries.rows + q.start + position;
}

// A sequence in scratch that pads each sequence to whole granules. Only the sequences that the
// launch takes have a place there. Finding it may take a load, which a hot loop should leave
// outside.
struct PaddedSpan {
  int index;  // among those
  Span span;

  FA_DEVICE PaddedSpan(const Axis& axis, int sequence, const Span& rows)
      : index(axis.ranks ? axis.ranks[sequence + 1].sequences - 1 : sequence), span(rows) {}

  template <int Granule>
  FA_DEVICE int64_t start(const Axis& axis) const {
    const int64_t slot = axis.offsets ? first_slot(span.start, index, Granule)
                                      : int64_t(span.batch) * ceil_div(axis.rows, Granule);
    return slot * Granule;
  }
};

// Its first row there.
template <int Granule>
FA_DEVICE int64_t padded_start(const Axis& axis, int index, const Span& span) {
  return PaddedSpan(axis, index, span).start<Granule>(axis);
}

}  // namespace fa
