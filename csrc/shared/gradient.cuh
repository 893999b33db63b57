// What the backward kernels of both families share: their scratch, and writing key gradients.
#pragma once

#include "shared/scores.cuh"

namespace fa {

// Where a sequence's head starts in Scratch::lse and Scratch::delta.
FA_DEVICE int64_t stats_start(const BackwardParams& params, const Sequence& s, int head) {
  return head * params.scratch.stats_rows + padded_start<kStatsGranule>(params.problem, s);
}

// The accumulator pieces of the 16 rows from `position`, a multiple of 16.
FA_DEVICE float* dq_pieces(const BackwardParams& params, const Sequence& s, int head, int position) {
  const Scratch& scratch = params.scratch;
  const int64_t row = head * scratch.dq_rows + padded_start<kDqGranule>(params.problem, s);
  return scratch.dq + (row + position) * scratch.dq_width;
}

// The LSE and delta of a thread's two query rows.
struct RowStats {
  float lse[2], delta[2];

  RowStats() = default;

  FA_DEVICE RowStats(const BackwardParams& params, const Sequence& s, const QueryRow (&rows)[2]) {
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = rows[r].position < s.q.length;
      const int64_t index = stats_start(params, s, rows[r].head) + rows[r].position;
      lse[r] = exists ? params.scratch.lse[index] : infinity();
      delta[r] = exists ? params.scratch.delta[index] : 0;
    }
  }
};

// Writes a warp's 16 consecutive rows from `first`, and columns from `column`, where they exist.
template <class T, int Columns>
FA_DEVICE void write_rows(const Tensor& to, const Span& span, int head, int first, int column,
                          int width, const Accumulator<Columns>& from, float factor) {
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const int position = first + fragment_row(r);
    store_row<T>(span.row(to, position, head) + column * sizeof(T),
                 position < span.length ? width - column : 0, from, r, factor);
  }
}

template <class T, int Columns>
FA_DEVICE void write_dq(const BackwardParams& params, const Span& q, const QueryRow (&rows)[2],
                        const Accumulator<Columns>& dq) {
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const auto [position, head] = rows[r];
    store_row<T>(q.row(params.dq, position, head), position < q.length ? params.problem.head_dim : 0,
                 dq, r, params.problem.scale);
  }
}

}  // namespace fa
