// The end of every forward kernel: normalise two rows, and write them in full or as a part.
#pragma once

#include "shared/scores.cuh"
#include "shared/softmax.cuh"

namespace fa {

// Which of how many parts of the keys a result covers.
struct Part {
  int index, count;
};

template <int Columns>
FA_DEVICE void store_partial_row(float* row, int width, const Accumulator<Columns>& from, int r,
                                 float factor) {
  const int own = fragment_column(0);
  FA_UNROLL for (int c = 0; c < Columns / 4; c += 2) {
    if (4 * c < width) {
      *reinterpret_cast<float2*>(row + own + 4 * c) = {from(r, c) * factor, from(r, c + 1) * factor};
    }
  }
}

template <class T, int Columns>
FA_DEVICE void write_output(const ForwardParams& params, const Sequence& s, Part part,
                            const QueryRow (&rows)[2], const Accumulator<Columns>& out,
                            const Softmax& softmax, float gain) {
  const Problem& p = params.problem;
  const Partials& partials = params.partials;
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const auto [position, head] = rows[r];
    float top = softmax.max[r], sum = sum_lanes<4>(softmax.sum[r]), factor = gain;
    if (params.sinks && part.index == 0 && !is_filler(s.index, p.batch)) {
      const float sink = params.sinks[head] * kLog2e, both = fmaxf(top, sink);
      const float shrink = fast_exp2(top - both);
      sum = sum * shrink + fast_exp2(sink - both);
      factor *= shrink;
      top = both;
    }
    factor = sum == 0 ? 0 : __fdividef(factor, sum);
    const float lse = top + __log2f(sum);

    const bool exists = position < s.q.length, leads = exists && lane() % 4 == 0;
    const int width = exists ? p.value_dim : 0;
    const int64_t index = lse_index(p, s.q, position, head);
    if (partials.splits > 1 && leads && part.index == 0) partials.counts[index] = part.count;
    if (part.count == 1) {
      store_row<T>(s.q.row(p.out, position, head), width, out, r, factor);
      if (leads && p.lse) p.lse[index] = sum == 0 ? params.blind_lse : lse * (1 / kLog2e);
    } else {
      const int64_t place = part.index * partials.rows + index;
      store_partial_row(partials.out + place * p.value_dim, width, out, r, factor);
      if (leads) partials.lse[place] = lse;
    }
  }
}

}  // namespace fa
