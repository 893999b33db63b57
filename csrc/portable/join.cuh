// Joins the results of warps that have each attended to keys of their own, for the same 16 rows.
#pragma once

#include "shared/softmax.cuh"

namespace fa::portable {

template <int Columns>
struct WarpVectors {
  float4 out[Columns / 8][32];
  Weight weights[2][32];
};

// Each warp has shared memory with a member `result`, and gets Slice columns, from warp() * Slice
// on. A warp that is left over repeats the last ones.
template <int Slice, class PerWarp, int Warps, int Columns>
FA_DEVICE Accumulator<Slice> join_columns(PerWarp (&warps)[Warps], const Accumulator<Columns>& out,
                                          Softmax& softmax) {
  WarpVectors<Columns>& own = warps[warp()].result;
  FA_UNROLL for (int i = 0; i < Columns / 2; i += 4) {
    own.out[i / 4][lane()] = {out.x[i], out.x[i + 1], out.x[i + 2], out.x[i + 3]};
  }
  FA_UNROLL for (int r = 0; r < 2; ++r) own.weights[r][lane()] = {softmax.max[r], softmax.sum[r]};
  __syncthreads();
  float factors[Warps][2];
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    Weight all[Warps];
    FA_UNROLL for (int w = 0; w < Warps; ++w) {
      all[w] = warps[w].result.weights[r][lane()];
      softmax.max[r] = fmaxf(softmax.max[r], all[w].max);
    }
    softmax.sum[r] = 0;
    FA_UNROLL for (int w = 0; w < Warps; ++w) {
      factors[w][r] = fast_exp2(all[w].max - softmax.max[r]);
      softmax.sum[r] += factors[w][r] * all[w].sum;
    }
  }
  Accumulator<Slice> slice{};
  const int first = min(warp() * Slice, Columns - Slice) / 8;
  FA_UNROLL for (int w = 0; w < Warps; ++w) {
    FA_UNROLL for (int i = 0; i < Slice / 2; i += 4) {
      const float4 x = warps[w].result.out[first + i / 4][lane()];
      slice.x[i] += factors[w][0] * x.x, slice.x[i + 1] += factors[w][0] * x.y;
      slice.x[i + 2] += factors[w][1] * x.z, slice.x[i + 3] += factors[w][1] * x.w;
    }
  }
  return slice;
}

}  // namespace fa::portable
