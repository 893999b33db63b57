// The step between the products of the portable backward kernels.
#pragma once

#include "shared/gradient.cuh"

namespace fa::portable {

// From Q K^T and dO V^T to the weights that multiplied V (less the dropout gain) and to dS (less
// the scale), both in place. mask() hides scores.
template <bool Modified, int Columns, class Mask>
FA_DEVICE void score_gradient(const Problem& p, Accumulator<Columns>& scores,
                              Accumulator<Columns>& grads, const RowStats& stats,
                              const ScoreModifier& modifier, int first_key, Mask mask) {
  if constexpr (Modified) {
    Accumulator<Columns> derivatives;
    derivatives.fill(1);
    modifier.apply(p, scores, first_key, [&](int r, int c, float d) { derivatives(r, c) = d; });
    mask();
    scores.each([&](float& x, int r, int) { x = fast_exp2(x - stats.lse[r]); });
    const Accumulator<Columns> undropped = scores;
    modifier.drop(p, scores, first_key);
    grads.each([&](float& x, int r, int c) {
      const float kept = scores(r, c) * p.modifiers.dropout_gain;
      x = (kept * x - undropped(r, c) * stats.delta[r]) * derivatives(r, c);
    });
  } else {
    mask();
    scores.each([&](float& x, int r, int c) {
      x = fast_exp2(fmaf(x, p.scale * kLog2e, -stats.lse[r]));
      grads(r, c) = x * (grads(r, c) - stats.delta[r]);
    });
  }
}

}  // namespace fa::portable
