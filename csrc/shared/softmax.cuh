// The online softmax of a thread's two rows, in base 2.
#pragma once

#include <cfloat>

#include "shared/fragment.cuh"

namespace fa {

// A factor for each of a thread's two rows.
struct RowFactors {
  float factor[2];

  template <int Columns>
  FA_DEVICE void apply(Accumulator<Columns>& out) const {
    out.each([&](float& x, int r, int) { x *= factor[r]; });
  }
};

template <int Columns>
FA_DEVICE float own_maximum(const Accumulator<Columns>& scores, int r) {
  float top[4] = {scores(r, 0), scores(r, 1), scores(r, 2), scores(r, 3)};  // to hide the latency
  FA_UNROLL for (int c = 4; c < Columns / 4; ++c) top[c % 4] = fmaxf(top[c % 4], scores(r, c));
  return fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3]));
}

// The same if that is positive, and else some negative score. Hopper compares three integers in
// one instruction, but only two floats.
template <int Columns>
FA_DEVICE float own_maximum_if_positive(const Accumulator<Columns>& scores, int r) {
  const auto bits = [&](int c) { return __float_as_int(scores(r, c)); };
  int top[2] = {bits(0), bits(1)};
  FA_UNROLL for (int c = 2; c < Columns / 4; c += 2) {
    top[c / 2 % 2] = __vimax3_s32(top[c / 2 % 2], bits(c), bits(c + 1));
  }
  return __int_as_float(max(top[0], top[1]));
}

struct Softmax {
  // A weight is exp2(score - max). Finite, so that a fully masked tile gives no NaN.
  float max[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};  // over this thread's columns only

  // Turns products into weights, with the true running maximum. The scale is positive. The largest
  // weight is 2^Headroom, which keeps small ones from vanishing in a narrow type.
  template <int Headroom = 0, int Columns>
  FA_DEVICE RowFactors update(Accumulator<Columns>& scores, float scale) {
    const RowFactors factors = raise_maxima<Headroom>(scores, scale);
    exponentiate(scores, scale);
    return factors;
  }

  // The same, but the maxima stay until a weight would pass 2^Ceiling; only then is moved(factors)
  // called. Any reference point gives the same softmax, and after a row's first tile it seldom
  // moves.
  template <int Headroom, int Ceiling, int Columns, class Moved>
  FA_DEVICE void update_lazily(Accumulator<Columns>& scores, float scale, Moved moved) {
    bool stay = true;
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      stay &= fmaxf(own_maximum_if_positive(scores, r), 0) * scale <= max[r] + Ceiling;
    }
    if (!__all_sync(kAllLanes, stay)) moved(raise_maxima<Headroom>(scores, scale));
    exponentiate(scores, scale);
  }

 private:
  template <int Headroom, int Columns>
  FA_DEVICE RowFactors raise_maxima(const Accumulator<Columns>& scores, float scale) {
    RowFactors factors;
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      float top = max_lanes<4>(own_maximum(scores, r)) * scale;
      if constexpr (Headroom != 0) top -= Headroom;
      top = fmaxf(max[r], top);
      factors.factor[r] = fast_exp2(max[r] - top);
      sum[r] *= factors.factor[r];
      max[r] = top;
    }
    return factors;
  }

  template <int Columns>
  FA_DEVICE void exponentiate(Accumulator<Columns>& scores, float scale) {
    scores.each([&](float& x, int r, int c) {
      x = fast_exp2(fmaf(x, scale, -max[r]));
      sum[r] += x;
    });
  }
};

}  // namespace fa
