// The steps between the products of the Hopper backward kernels. Queries may run down the rows or
// across the columns: lse(r, c) and delta(r, c) give their statistics either way.
#pragma once

#include "hopper/wgmma.cuh"
#include "shared/scores.cuh"

namespace fa::hopper {

template <int N, class Lse>
FA_DEVICE void exponentiate(Accumulator<N>& scores, float scale, const RowMask& mask, int first,
                            Lse lse) {
  mask.apply(scores, first);
  scores.each([&](float& x, int r, int c) { x = fast_exp2(fmaf(x, scale, -lse(r, c))); });
  pin(scores);
}

// From products to weights, without a softcap. This can run while dO V^T is still in flight.
template <int N, class Lse>
FA_DEVICE void to_weights(const Problem& p, Accumulator<N>& scores, const RowMask& mask, int first,
                          Lse lse) {
  exponentiate(scores, p.scale * kLog2e, mask, first, lse);
}

// From dO V^T to dS, less the scale. `scores` are weights by now; under a softcap they are still
// products, whose derivative is needed first, and become weights here.
template <bool Capped, int N, class Lse, class Delta>
FA_DEVICE void to_score_gradients(const Problem& p, Accumulator<N>& scores, Accumulator<N>& grads,
                                  const RowMask& mask, int first, Lse lse, Delta delta) {
  grads.each([&](float& x, int r, int c) { x -= delta(r, c); });
  if constexpr (Capped) {
    const Softcap cap(p.scale, p.modifiers.softcap);
    scores.each([&](float& x, int r, int c) {
      x = fast_tanh(x * cap.inner);
      grads(r, c) *= 1 - x * x;
    });
    exponentiate(scores, cap.outer, mask, first, lse);
  }
  grads.each([&](float& x, int r, int c) { x *= scores(r, c); });
}

// A statistic of the queries that run across the columns.
struct ByColumn {
  const float* values;

  FA_DEVICE float operator()(int, int c) const {
    const float2 pair = *reinterpret_cast<const float2*>(values + fragment_column(c / 2 * 2));
    return c % 2 ? pair.y : pair.x;
  }
};

}  // namespace fa::hopper
