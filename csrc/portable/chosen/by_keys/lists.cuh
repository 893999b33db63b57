// How the by-keys kernels divide the lists of the inverted index, and load their keys.
#pragma once

#include "portable/chosen/gather.cuh"
#include "portable/chosen/tiles.h"
#include "support/chosen/choosers.cuh"

namespace fa::portable {

// Queries that name one block of keys. The heads of a GQA group alternate in its rows.
struct List {
  struct alignas(8) Item {
    int position, entry;
  };

  const Chooser* items;
  int rows, first_key;

  // The position is -1 past the end. It is not yet bounded by the sequence.
  FA_DEVICE Item item_of(const Pass& p, int row) const {
    const Chooser* item = items + p.group.divide(row);
    return row < rows ? *reinterpret_cast<const Item*>(&item->block) : Item{-1, 0};
  }
};

// Calls visit(sequence, list) for one of so many equal shares of a region's items. So a block of
// keys that every query names holds up nothing; unless `whole` gives each list to the share in
// which it begins.
template <bool Cached, class Visit>
FA_DEVICE void visit_share(const Pass& p, const Choosers& choosers, int region, int share,
                           const Divisor& shares, bool whole, Visit visit) {
  const Chooser* items = items_of(choosers, region);
  const int total = clamp(choosers.counters[region], 0, choosers.capacity);
  const int size = shares.divide(total + shares.value - 1), end = min((share + 1) * size, total);
  for (int begin = share * size; begin < end;) {
    const Chooser first = items[begin];
    const Sequence s = find_sequence<Cached>(p, first.sequence);
    const Range list = choosers_of(choosers, p, s, region, first.key_block);
    const int count = clamp(list.end, begin + 1, whole ? total : end) - begin;
    if (!whole || list.begin == begin) {
      visit(s, List{items + begin, count * p.group.value, first.key_block << choosers.key_shift});
    }
    begin += count;
  }
}

// The keys that any query sees. No other is read, since a page before a window may be freed.
FA_DEVICE Range reachable_keys(const Pass& p, const Sequence& s) {
  return Band(p, s).keys_of(Range{0, s.q.length});
}

template <bool Cached, class Stage>
FA_DEVICE void fetch_keys(Stage& stage, const Pass& p, const Sequence& s, int kv_head, int first) {
  static_assert(Stage::kKeys == 16 * kByKeysWarps);
  const int row = 16 * warp(), key = first + row + lane() % 16;
  const bool exists = reachable_keys(p, s).holds(key, 1);
  const PagedRow place = place_of_key<Cached>(p.cache, s.k, exists ? key : kNoKey);
  const char* address = row_at<Cached>(p.cache, lane() < 16 ? p.k : p.v, place, kv_head);
  const unsigned present =
      __ballot_sync(kAllLanes, exists && (!Cached || has_page(p.cache, place.page)));
  WarpRows<16>(row).copy<false>(stage.k, address, present, 0, p.head_dim);
  WarpRows<16>(row).copy<false>(stage.v, address, present, 16, p.value_dim);
}

}  // namespace fa::portable
