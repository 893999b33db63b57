// A block first checks the pages of its keys, and spoils the queries from the first that would see
// one that does not exist.
#pragma once

#include "shared/mask.cuh"

namespace fa::portable {

// The whole block calls this, best while its first loads are on their way. A call with a mask is
// left alone, since that may be what hides such a page.
template <int Threads>
FA_DEVICE void check_pages(const ForwardParams& params, Sequence& s, Range keys) {
  const Cache& cache = params.pass.cache;
  if (!cache.page_table || params.masks.bias.data || params.masks.blocks.by_query.data) return;
  if (keys.size() == 0) return;
  const int* table = cache.page_table + s.k.batch * cache.page_table_stride;
  const int first = cache.page_size.divide(s.k.start + keys.begin);
  const int last = cache.page_size.divide(s.k.start + keys.end - 1);
  unsigned largest = 0;
  FA_ROLLED for (int entry = first + threadIdx.x; entry <= last; entry += 8 * Threads) {
    FA_UNROLL for (int i = 0; i < 8; ++i) {
      largest = max(largest, unsigned(table[min(entry + i * Threads, last)]));
    }
  }
  if (!__syncthreads_or(!has_page(cache, largest))) [[likely]]
    return;
  int entry = first;
  FA_ROLLED while (entry < last && has_page(cache, table[entry])) { ++entry; }
  const int key = max(entry * cache.page_size.value - s.k.start, keys.begin);
  s.spoiled = min(s.spoiled, first_to_reach(params.pass.window, key) - s.diagonal);
}

}  // namespace fa::portable
