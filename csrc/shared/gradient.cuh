// What the backward kernels of both families share: their scratch, and writing key gradients.
#pragma once

#include <cfloat>

#include "shared/scores.cuh"
#include "shared/softmax.cuh"

namespace fa {

// Where a sequence's head starts in Scratch::lse and Scratch::minus_delta.
FA_DEVICE int64_t stats_start(const BackwardParams& params, const PaddedSpan& q, int head) {
  return head * params.scratch.stats_rows + q.start<kStatsGranule>(params.pass.queries);
}

FA_DEVICE int64_t stats_start(const BackwardParams& params, const Sequence& s, int head) {
  return stats_start(params, PaddedSpan(params.pass.queries, s.index, s.q), head);
}

// The pieces of a span's 16 rows from `position`, a multiple of 16.
FA_DEVICE float* sum_pieces(const Sum& sum, const Axis& axis, const PaddedSpan& span, int head,
                            int position) {
  const int64_t row = head * sum.rows + span.start<kSumGranule>(axis) + position;
  return sum.data + row * sum.width;
}

FA_DEVICE float* dq_pieces(const BackwardParams& params, const Sequence& s, int head,
                           int position) {
  const Axis& axis = params.pass.queries;
  return sum_pieces(params.scratch.dq, axis, {axis, s.index, s.q}, head, position);
}

template <int Columns>
FA_DEVICE void add_pieces(float* pieces, int column, const Accumulator<Columns>& from) {
  float* own = pieces + 16 * column + lane();
  FA_UNROLL for (int i = 0; i < Columns / 2; ++i) atomicAdd(own + 32 * i, from.x[i]);
}

// The backward's weights are exp2(score - LSE). A huge LSE is rounded so coarsely that this may
// overflow or vanish. Such an LSE is lowered by its rounding error, and its weights are clamped to
// 1. To keep the clamp off the hot loop, the lowest bit of an LSE says whether its granule needs
// it.
FA_DEVICE bool is_huge(float lse) { return fabsf(lse) > 1 << 17 && lse != infinity(); }

// From the forward's LSE to base 2; +inf for a row with no weights.
FA_DEVICE float backward_lse(float natural) {
  const float lse = natural == -infinity() ? infinity() : natural * kLog2e;
  return is_huge(lse) ? fmaxf(lse - fabsf(lse) * 0x1p-21f, -FLT_MAX) : lse;
}

FA_DEVICE float with_clamp_bit(float lse, bool clamps) {
  return __int_as_float(clamps ? __float_as_int(lse > FLT_MAX ? FLT_MAX : lse) | 1
                               : __float_as_int(lse) & ~1);
}

FA_DEVICE bool has_clamp_bit(float lse) { return __float_as_int(lse) & 1; }

// From products to weights. lse(r, c) is the LSE of a score's query.
template <bool Clamps, int Columns, class Lse>
FA_DEVICE void exponentiate(Accumulator<Columns>& scores, float scale, const Lse& lse) {
  scores.each([&](float& x, int r, int c) {
    x = fmaf(x, scale, -lse(r, c));
    x = fast_exp2(Clamps ? min_or_nan(x, 0) : x);
  });
}

// The LSE and delta of a thread's two query rows.
struct RowStats {
  float lse[2], delta[2];

  RowStats() = default;

  FA_DEVICE float operator()(int r, int) const { return lse[r]; }
  FA_DEVICE bool clamps() const { return has_clamp_bit(lse[0]) || has_clamp_bit(lse[1]); }

  FA_DEVICE RowStats(const BackwardParams& params, const Sequence& s, const QueryRow (&rows)[2]) {
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const bool exists = rows[r].position < s.q.length;
      const int64_t index = stats_start(params, s, rows[r].head) + rows[r].position;
      lse[r] = exists ? params.scratch.lse[index] : infinity();
      delta[r] = exists ? -params.scratch.minus_delta[index] : 0;
    }
  }

  // For a kernel without scratch: from the forward's LSE in `lse` to what the scratch would hold.
  FA_DEVICE void encode() {
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      lse[r] = backward_lse(lse[r]);
      lse[r] = with_clamp_bit(lse[r], is_huge(lse[r]));
    }
  }
};

// A bias may make all of a row's scores huge, and then its LSE is too coarse to tell how many keys
// share the weight. So the first kernel sums such a row's weights. This returns the factors that
// normalise them, and leaves those in Scratch::norms for the kernels after it.
FA_DEVICE RowFactors publish_norms(const BackwardParams& params, const Sequence& s,
                                   const QueryRow (&rows)[2], const RowStats& stats,
                                   const float (&own_sums)[2]) {
  RowFactors norms{1, 1};
  if (!params.masks.bias.data) return norms;
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const float sum = sum_lanes<4>(own_sums[r]);
    if (is_huge(stats.lse[r]) && sum > 0) norms.factor[r] = __fdividef(1, sum);
    const bool has_place = (rows[r].position & -kStatsGranule) < s.q.length;
    if (params.scratch.norms && has_place && lane() % 4 == 0) {
      params.scratch.norms[stats_start(params, s, rows[r].head) + rows[r].position] =
          norms.factor[r];
    }
  }
  return norms;
}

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

enum class KeyGradient { kDk, kDv };

// Writes a warp's part of dK or dV; or adds it, where other jobs share its keys.
template <class T, KeyGradient Which, int Columns>
FA_DEVICE void write_key_rows(const BackwardParams& params, const Sequence& s, int query_head,
                              int first, int column, const Accumulator<Columns>& from) {
  constexpr bool kDk = Which == KeyGradient::kDk;
  const Pass& p = params.pass;
  if (const Sum& sum = kDk ? params.scratch.dk : params.scratch.dv; !sum.data) {
    write_rows<T>(kDk ? params.dk : params.dv, s.k, p.group.divide(query_head), first, column,
                  kDk ? p.head_dim : p.value_dim, from, kDk ? p.scale : p.modifiers.dropout_gain);
  } else if (first < s.k.length) {
    const int head = params.scratch.summed_heads.divide(query_head);
    add_pieces(sum_pieces(sum, p.keys, {p.keys, s.index, s.k}, head, first), column, from);
  }
}

template <class T, int Columns>
FA_DEVICE void write_dq(const BackwardParams& params, const Span& q, const QueryRow (&rows)[2],
                        const Accumulator<Columns>& dq, int column = 0) {
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const auto [position, head] = rows[r];
    store_row<T>(q.row(params.dq, position, head) + column * sizeof(T),
                 position < q.length ? params.pass.head_dim - column : 0, dq, r, params.pass.scale);
  }
}

}  // namespace fa
