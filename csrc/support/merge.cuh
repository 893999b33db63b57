// The merge of split-K: joins the results over parts of the keys, one row to a warp.
#pragma once

#include <cfloat>

#include "shared/instances.cuh"

namespace fa::support {

inline constexpr int kMergeRows = 4;

template <class T>
__global__ __launch_bounds__(32 * kMergeRows,
                             4) void merge(const __grid_constant__ ForwardParams params) {
  describe_kernel<SupportKernel<T, 32 * kMergeRows, kMergeRows>, Role::kMerge>();
  const Problem& p = params.problem;
  const Partials& partials = params.partials;
  const int index = blockIdx.x * kMergeRows + warp();
  const int position = index % p.queries.rows, unit = index / p.queries.rows;
  char* row = p.out.at(unit / p.heads, position, unit % p.heads);
  pdl_wait_and_launch();
  if (index >= partials.rows) return;

  // Loaded before the count is known, which takes one trip to memory off a decode step.
  float lse[kMaxSplits / 32], top = -infinity(), sum = 0;
  FA_UNROLL for (int i = 0; i < kMaxSplits / 32; ++i) {
    lse[i] = partials.lse[min(32 * i + lane(), partials.splits - 1) * partials.rows + index];
  }
  const int count = min(partials.counts[index], partials.splits);
  if (count <= 1) return;
  FA_UNROLL for (int i = 0; i < kMaxSplits / 32; ++i) {
    if (32 * i + lane() >= count) lse[i] = -infinity();
    top = fmaxf(top, lse[i]);
  }
  top = fmaxf(max_lanes<32>(top), -FLT_MAX);
  __shared__ float weights[kMergeRows][kMaxSplits];
  float* own_weights = weights[warp()];
  FA_UNROLL for (int i = 0; i < kMaxSplits / 32; ++i) {
    sum += own_weights[32 * i + lane()] = fast_exp2(lse[i] - top);
  }
  sum = sum_lanes<32>(sum);
  __syncwarp();
  if (p.lse && lane() == 0) {
    p.lse[index] = sum == 0 ? params.blind_lse : (top + __log2f(sum)) * (1 / kLog2e);
  }

  const float factor = sum == 0 ? 0 : 1 / sum;
  for (int column = 4 * lane(); column < p.value_dim; column += 128) {
    float4 total{};
    constexpr int kInFlight = 16;
    for (int first = 0; first < count; first += kInFlight) {
      float4 x[kInFlight];
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const float* part = partials.out + ((first + i) * partials.rows + index) * p.value_dim;
        x[i] = first + i < count ? *reinterpret_cast<const float4*>(part + column) : float4{};
      }
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const float w = own_weights[first + i] * factor;
        total = {total.x + w * x[i].x, total.y + w * x[i].y, total.z + w * x[i].z,
                 total.w + w * x[i].w};
      }
    }
    *reinterpret_cast<uint2*>(row + 2 * column) = {to_pair<T>(total.x, total.y),
                                                   to_pair<T>(total.z, total.w)};
  }
}

}  // namespace fa::support
