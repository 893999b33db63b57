// The passes over indices or pages that run before or after attention. See Mark for what each does.
#pragma once

#include "support/mark_params.h"
#include "support/masks.cuh"

namespace fa::support {

inline constexpr int kMarkWarps = kMaskThreads / 32;

// A warp's bits for one window of keys. A row with more keys is read again for each window.
inline constexpr int kWindowWords = 1024;
struct alignas(16) WarpBits {
  uint32_t words[kWindowWords + kRowWords];  // the last ones move each warp to other banks

  FA_DEVICE void clear(int count) {
    FA_ROLLED for (int i = 4 * lane(); i < count; i += 4 * 32) four(i) = {};
    __syncwarp();
  }
  FA_DEVICE uint4& four(int first) { return reinterpret_cast<uint4&>(words[first]); }
};

// A lane's share of the entries from `first`. The row's last stands for those past it, which spares
// a branch for each.
template <int Count>
struct LaneEntries {
  IndexRow::Entry of[Count];

  FA_DEVICE LaneEntries(const Indices& indices, const IndexRow& row, int first) {
    FA_UNROLL for (int i = 0; i < Count; ++i) {
      const int index = min(first + 32 * i + lane(), indices.entries - 1);
      __builtin_assume(index < indices.entries);
      of[i] = row.entry(index);
    }
  }
};

// A block's warps take adjacent queries, whose rows of a bitmap they write together.
FA_DEVICE void mark_keys(const MarkParams& params, Coordinates at,
                         WarpBits (&windows)[kMarkWarps]) {
  constexpr int kInFlight = 16;
  const Indices& indices = params.indices;
  const Extents& blocks = params.blocks;
  const Sequence s = find_sequence(params.pass, at.sequence);
  const int first_query = at.query - warp();
  if (first_query >= s.q.length) return;
  const IndexRow row(indices, s.q, min(at.query, s.q.length - 1), at.head);
  const int plane = at.sequence * blocks.heads.value + at.head;
  const int first_block =
      (plane * blocks.queries.value + at.query / kMaskBlock) * blocks.keys.value;
  const int size = 1 << indices.key_shift, all_words = ceil_div(s.k.length, kMaskBlock) * kRowWords;
  WarpBits& own = windows[warp()];
  FA_ROLLED for (int first = 0; first < all_words; first += kWindowWords) {
    const int count = min(all_words - first, kWindowWords);
    own.clear(count);
    const Range keys{32 * first, min(32 * (first + count), s.k.length)};
    FA_ROLLED for (int passed = 0; passed < indices.entries; passed += 32 * kInFlight) {
      const LaneEntries<kInFlight> entries(indices, row, passed);
      FA_UNROLL for (const IndexRow::Entry& entry : entries.of) {
        const int key = row.first_key(entry, keys);
        const uint32_t bits = opaque(low_bits(size) << (key & 31));
        if (key != kNoKey) atomicOr(own.words + (key >> 5 & kWindowWords - 1), bits);
      }
    }
    __syncthreads();
    const int query = threadIdx.x % kMarkWarps;
    FA_ROLLED for (int i = threadIdx.x / kMarkWarps * kRowWords; i < count; i += 32 * kRowWords) {
      uint4 bits = windows[query].four(i);  // a large block has set only its first word
      if (size > 64) bits.z = bits.x;
      if (size > 32) bits.y = bits.x, bits.w = bits.z;
      bitmap_row(params, first_block + (first + i) / kRowWords, first_query % kMaskBlock + query) =
          bits;
    }
    __syncthreads();
  }
}

// The first of equal entries stays, so the copy is the same in every run.
FA_DEVICE void mark_repeats(const MarkParams& params, const IndexRow& row, int* distinct,
                            WarpBits& window) {
  const Pass& p = params.pass;
  const Indices& indices = params.indices;
  const int all_words = (p.cache.capacity >> indices.key_shift) / 32 + 1;
  FA_ROLLED for (int first = 0; first < all_words; first += kWindowWords) {
    window.clear(min(all_words - first, kWindowWords));
    IndexRow::Entry next = row.entry(lane());
    FA_ROLLED for (int index = lane(); index - lane() < indices.entries; index += 32) {
      const int key = row.first_key(next, {0, p.cache.capacity});
      next = row.entry(index + 32);
      const int entry = key >> indices.key_shift, word = (entry >> 5) - first;
      const uint32_t bit = unsigned(word) < kWindowWords ? 1u << (entry & 31) : 0;
      bool repeats = bit && window.words[word] & bit;
      __syncwarp();
      if (__any_sync(kAllLanes, bit && !repeats && atomicOr(&window.words[word], bit) & bit)) {
        FA_ROLLED for (int other = 0; other < 32; ++other) {
          repeats |= (__shfl_sync(kAllLanes, entry, other) == entry) & (other < lane());
        }
      }
      __syncwarp();
      if (index < indices.entries && (bit || key == kNoKey)) distinct[index] = repeats ? -1 : entry;
    }
  }
}

// A counting sort into 32 stretches, which end at the row's last key. Lane i counts stretch i.
FA_DEVICE void order_entries(const MarkParams& params, const IndexRow& row, int* ordered,
                             WarpBits& counts) {
  const Indices& indices = params.indices;
  const auto each_key = [&](auto visit) {
    constexpr int kInFlight = 8;
    FA_ROLLED for (int first = 0; first < indices.entries; first += 32 * kInFlight) {
      const LaneEntries<kInFlight> entries(indices, row, first);
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const int key = row.first_key(entries.of[i], {0, params.pass.cache.capacity});
        if (key != kNoKey && first + 32 * i + lane() < indices.entries) visit(key);
      }
    }
    __syncwarp();
  };
  int last = 0;
  counts.clear(32);
  each_key([&](int key) { last = max(last, key); });
  const unsigned per_key = ~0u / (max_lanes<32>(last) + 1);  // sm_75 has no __reduce_max_sync
  const auto take_place = [&](int key) { return atomicAdd(&counts.words[key * per_key >> 27], 1); };
  each_key(take_place);
  const int count = counts.words[lane()], end = sum_through_lane(count);
  counts.words[lane()] = end - count;
  __syncwarp();
  each_key([&](int key) { ordered[take_place(key)] = key >> indices.key_shift; });
  const int named = __shfl_sync(kAllLanes, end, 31);
  FA_ROLLED for (int i = named + lane(); i < indices.entries; i += 32) ordered[i] = -1;
}

// Whether one of the warp's entries names a key in `seen` whose page does not exist.
FA_DEVICE bool names_lost_page(const MarkParams& params, const Span& keys, const IndexRow& row,
                               int first_entry, Range seen) {
  constexpr int kEach = kPageCheckEntries / 32;
  const Cache& cache = params.pass.cache;
  const int size = 1 << params.indices.key_shift;
  const LaneEntries<kEach> entries(params.indices, row, first_entry);
  unsigned largest = 0;
  // Keys that are a page apart, and the block's last, meet all of its pages.
  FA_ROLLED for (int offset = 0;; offset += cache.page_size.value) {
    int pages[kEach];
    FA_UNROLL for (int i = 0; i < kEach; ++i) {
      const int first = row.first_key(entries.of[i], seen);
      const int key = clamp(first + min(offset, size - 1), seen.begin, seen.end - 1);
      pages[i] = place_of_key(cache, keys, first == kNoKey ? kNoKey : key).page;
    }
    FA_UNROLL for (int page : pages) largest = max(largest, unsigned(page));
    if (offset >= size - 1) return __any_sync(kAllLanes, !has_page(cache, largest));
  }
}

// A warp gives NaN to one query of so many heads.
FA_DEVICE void spoil(const MarkParams& params, const Span& q, int query, int group) {
  const Pass& p = params.pass;
  FA_ROLLED for (int member = 0; member < params.members; ++member) {
    const int head = group * params.members + member;
    auto* out = reinterpret_cast<uint16_t*>(q.row(p.out, query, head));
    FA_ROLLED for (int i = lane(); i < p.value_dim; i += 32) out[i] = 0x7fff;  // in both types
    if (p.lse && lane() == 0) p.lse[lse_index(p, q, query, head)] = not_a_number();
  }
}

// The two checks of pages look while attention still runs, and wait for that only before they
// write.
FA_DEVICE void mark_lost_pages(const MarkParams& params, Coordinates at) {
  const Pass& p = params.pass;
  const auto start_of = [&](int sequence) { return packed_start(p.queries, sequence, p.batch); };
  const Sequence s = find_sequence(
      p, p.queries.offsets ? owner_of_slot(at.query, p.batch, start_of) : at.sequence);
  const int shift = params.indices.query_shift, first = (at.query << shift) - s.q.start;
  const Range queries{first, min(first + (1 << shift), s.q.length)};
  if (first < 0 || queries.size() == 0) return;
  const IndexRow row(params.indices, s.q, first, at.head);
  const auto is_spoiled = [&](Range some) {
    return names_lost_page(params, s.k, row, at.key * kPageCheckEntries, Band(p, s).keys_of(some));
  };
  if (!is_spoiled(queries)) return;
  pdl_wait();
  FA_ROLLED for (int query = queries.begin; query < queries.end; ++query) {
    if (is_spoiled({query, query + 1})) spoil(params, s.q, query, at.head);
  }
}

FA_DEVICE bool hides(const Bias& bias, const char* value) {
  if (bias.element == FA_BOOL) return !*value;
  if (bias.element == FA_FP32) return *reinterpret_cast<const float*>(value) == -infinity();
  return *reinterpret_cast<const uint16_t*>(value) == (bias.element == FA_BF16 ? 0xff80 : 0xfc00);
}

// A warp takes some entries of a sequence's table, and some of its queries.
FA_DEVICE void mark_shown_lost_pages(const MarkParams& params, Coordinates at) {
  constexpr int kEach = kPageCheckEntries / 32;
  const Pass& p = params.pass;
  const Cache& cache = p.cache;
  const Sequence s = find_sequence(p, at.sequence);
  const int first_query = at.query * kPageCheckQueries;
  const Range queries{first_query, min(first_query + kPageCheckQueries, s.q.length)};
  if (queries.size() == 0) return;
  const auto keys_on = [&](int own, Range seen) {
    const int64_t entry = at.key * kPageCheckEntries + 32 * own + lane();
    const int first = min(entry * cache.page_size.value, int64_t{cache.capacity}) - s.k.start;
    return Range{max(first, seen.begin), min(first + cache.page_size.value, seen.end)};
  };
  const Range reach = Band(p, s).keys_of(queries);
  unsigned lost = 0;  // a bit for each of the lane's entries
  FA_UNROLL for (int i = 0; i < kEach; ++i) {
    const Range keys = keys_on(i, reach);
    const int page = place_of_key(cache, s.k, keys.size() ? keys.begin : kNoKey).page;
    lost |= !has_page(cache, page) << i;
  }
  if (!__any_sync(kAllLanes, lost)) return;
  pdl_wait();
  FA_ROLLED for (int query = queries.begin; query < queries.end; ++query) {
    const Range seen = Band(p, s).keys_of(Range{query, query + 1});
    FA_ROLLED for (int head = 0; head * params.members < p.heads; ++head) {
      bool shown = false;
      FA_ROLLED for (unsigned left = lost; left; left &= left - 1) {
        const Range keys = keys_on(__ffs(left) - 1, seen);
        FA_ROLLED for (int key = keys.begin; key < keys.end; ++key) {
          shown |= !hides(params.mask, params.mask.at(s.index, head, query, s.k.start + key));
        }
      }
      if (__any_sync(kAllLanes, shown)) spoil(params, s.q, query, head);
    }
  }
}

template <class T>
__global__ __launch_bounds__(kMaskThreads,
                             4) void mark_indices(const __grid_constant__ MarkParams params) {
  describe_kernel<SupportKernel<T, kMaskThreads, kMarkWarps>, Role::kMarkIndices>();
  __shared__ WarpBits windows[kMarkWarps];
  const int task = blockIdx.x * kMarkWarps + warp();
  const Coordinates at = unravel(task, params.tasks);
  const bool exists = task < params.tasks.count;
  if (params.mark == Mark::kLostPages) {
    if (exists) params.mask.data ? mark_shown_lost_pages(params, at) : mark_lost_pages(params, at);
    if (blockIdx.x + 1 < gridDim.x) return;  // one block is enough to keep the stream in order
  }
  pdl_wait_and_launch();
  if (params.mark == Mark::kKeys) mark_keys(params, at, windows);
  if (!params.copy || !exists) return;
  const IndexRow row(params.indices, {at.sequence, 0, params.pass.queries.rows},
                     at.query << params.indices.query_shift, at.head);
  int* const copy = params.copy + int64_t{task} * params.indices.entries;
  params.mark == Mark::kRepeats ? mark_repeats(params, row, copy, windows[warp()])
                                : order_entries(params, row, copy, windows[warp()]);
}

}  // namespace fa::support
