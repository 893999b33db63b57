// The passes over the queries that come before and after the main backward kernels.
#pragma once

#include "shared/gradient.cuh"
#include "shared/schedule.cuh"

namespace fa::support {

inline constexpr int kPassThreads = 256;

// A thread's share of the dot product of two rows, which eight lanes compute together.
template <class T>
FA_DEVICE float partial_dot(const char* a, const char* b, int width) {
  struct alignas(16) Vector {
    T x[8];
  };
  Vector left[4], right[4];
  FA_UNROLL for (int i = 0; i < 4; ++i) {
    if (const int at = 8 * i + lane() % 8; 8 * at < width) {
      left[i] = reinterpret_cast<const Vector*>(a)[at];
      right[i] = reinterpret_cast<const Vector*>(b)[at];
    }
  }
  float sum = 0;
  FA_UNROLL for (int i = 0; i < 4; ++i) {
    if (8 * (8 * i + lane() % 8) < width) {
      FA_UNROLL for (int j = 0; j < 8; ++j) sum += float(left[i].x[j]) * float(right[i].x[j]);
    }
  }
  return sum;
}

// Fills the scratch for one granule of one head: the LSE in base 2, delta, and a zero dQ.
template <class T>
__global__ __launch_bounds__(kPassThreads) void prepare(const __grid_constant__ BackwardParams params) {
  const Problem& p = params.problem;
  const Scratch& scratch = params.scratch;
  chain_kernels();
  if (blockIdx.x == 0 && threadIdx.x < 2) scratch.counters[threadIdx.x] = 0;
  const Work work = find_work<kStatsGranule>(params.schedule, p.queries, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s{work.sequence, query_span(p, work.sequence)};
  const bool filler = is_filler(s.index, p.batch);

  __shared__ float dots[kStatsGranule];
  FA_ROLLED for (int row = threadIdx.x / 8; row < kStatsGranule; row += kPassThreads / 8) {
    const int position = work.first + row;
    const float dot = sum_lanes<8>(partial_dot<T>(s.q.row(p.out, position, work.head),
                                                  s.q.row(params.dout, position, work.head),
                                                  position < s.q.length && !filler ? p.value_dim : 0));
    if (lane() % 8 == 0) dots[row] = dot;
  }
  if (scratch.dq) {
    const int rows = min(ceil_div(s.q.length, kDqGranule) * kDqGranule - work.first, kStatsGranule);
    float4* to = reinterpret_cast<float4*>(dq_pieces(params, s, work.head, work.first));
    for (int i = threadIdx.x; i < rows * scratch.dq_width / 4; i += kPassThreads) to[i] = {};
  }
  __syncthreads();

  if (threadIdx.x >= kStatsGranule) return;
  const int position = work.first + threadIdx.x;
  float lse = infinity(), delta = 0;
  if (position < s.q.length) {
    const int64_t index = lse_index(p, s.q, position, work.head);
    if (!filler) {
      delta = dots[threadIdx.x] - (params.dlse ? params.dlse[index] : 0);
      if (p.lse[index] != -infinity()) lse = p.lse[index] * kLog2e;
    }
    params.delta[index] = delta;
  }
  const int64_t place = stats_start(params, s, work.head) + position;
  scratch.lse[place] = lse;
  scratch.delta[place] = delta;
}

// Scales the summed dQ and writes it in its own type. A warp takes 16 rows.
template <class T>
__global__ __launch_bounds__(kPassThreads) void finish(const __grid_constant__ BackwardParams params) {
  const Problem& p = params.problem;
  chain_kernels();
  const Work work = find_work<kStatsGranule>(params.schedule, p.queries, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s{work.sequence, query_span(p, work.sequence)};
  const int first = work.first + 16 * warp();
  if (first >= s.q.length) return;
  const float* pieces = dq_pieces(params, s, work.head, first);
  for (int column = 0; column < p.head_dim; column += 32, pieces += 16 * 32) {
    Accumulator<32> dq;
    if (params.scratch.dq_vectors) {
      FA_UNROLL for (int i = 0; i < 4; ++i) {
        const auto [a, b, c, d] = reinterpret_cast<const float4*>(pieces)[32 * i + lane()];
        float* x = dq.x + 4 * i;
        x[0] = a, x[1] = b, x[2] = c, x[3] = d;
      }
    } else {
      FA_UNROLL for (int i = 0; i < 16; ++i) dq.x[i] = pieces[32 * i + lane()];
    }
    write_rows<T>(params.dq, s.q, work.head, first, column, p.head_dim, dq, p.scale);
  }
}

}  // namespace fa::support
