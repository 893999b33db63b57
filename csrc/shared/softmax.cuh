// The online softmax of a thread's two rows, in base 2.
#pragma once

#include <cfloat>

#include "shared/fragment.cuh"

namespace fa {

// What earlier results must be multiplied by, now that the row maxima have grown.
struct Correction {
  float factor[2];

  template <int Columns>
  FA_DEVICE void apply(Accumulator<Columns>& out) const {
    out.each([&](float& x, int r, int) { x *= factor[r]; });
  }

  // Late in a long row the maximum seldom moves.
  template <int Columns>
  FA_DEVICE void apply_if_needed(Accumulator<Columns>& out) const {
    if (__any_sync(kAllLanes, factor[0] != 1 || factor[1] != 1)) apply(out);
  }
};

struct Softmax {
  float max[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a fully masked block gives no NaN
  float sum[2] = {0, 0};                // over this thread's columns only

  // Turns scores into weights exp2(score * scale - max). The scale is positive. The largest weight
  // is 2^Headroom, which keeps small ones from vanishing in a narrow type.
  template <int Headroom = 0, int Columns>
  FA_DEVICE Correction update(Accumulator<Columns>& scores, float scale) {
    constexpr int kOwn = Accumulator<Columns>::kOwnColumns;
    Correction correction;
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      float even = scores(r, 0), odd = scores(r, 1);  // two chains hide the latency
      FA_UNROLL for (int c = 2; c < kOwn; c += 2) {
        even = fmaxf(even, scores(r, c));
        odd = fmaxf(odd, scores(r, c + 1));
      }
      float top = max_lanes<4>(fmaxf(even, odd)) * scale;
      if constexpr (Headroom != 0) top -= Headroom;
      top = fmaxf(max[r], top);
      correction.factor[r] = fast_exp2(max[r] - top);
      max[r] = top;
      sum[r] *= correction.factor[r];
    }
    scores.each([&](float& x, int r, int) {
      x = fast_exp2(fmaf(x, scale, -max[r]));
      sum[r] += x;
    });
    return correction;
  }
};

}  // namespace fa
