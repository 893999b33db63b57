// What the decode kernel takes beyond the common parameters.
#pragma once

#include "shared/params.h"

namespace fa::portable {

// The kernel holds so many lengths in shared memory. In a larger batch, each is that of a bucket of
// adjacent sequences. Above the second limit their sum might overflow, so sequences stay whole.
inline constexpr int kMostBuckets = 4096, kMostSharedSequences = 1 << 24;

// How it divides the keys of a batch: see shares.cuh.
struct Shares {
  int count;                    // in the grid; 0 gives every sequence Partials::fixed_parts
  int even;                     // a long call is cut into so many equal shares
  int whole;                    // a short one into about so many, none of which spans two sequences
  int most_evicted;             // up to so many tiles in all, K and V are evicted first from L2
  int bucket = 1, buckets = 0;  // sequences in each; if several, `whole` is 0
  int longest = 0;  // the most tiles that a sequence counts for, so that sums fit an int

  void fit(int batch) {
    bucket = ceil_div(batch, kMostBuckets), buckets = ceil_div(batch, bucket);
    longest = kMaxLength / (bucket * kMostBuckets);
  }
};

struct DecodeParams : ForwardParams {
  Shares shares;
  Divisor kv_heads;
  bool appends;  // whether the kernel appends `new_rows` itself
  NewRows new_rows;
};

}  // namespace fa::portable
