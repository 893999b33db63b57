// The passes over the queries that come before and after the main backward kernels.
#pragma once

#include "shared/gradient.cuh"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"
#include "support/params.h"

namespace fa::support {

inline constexpr int kPassThreads = 256;

// Sets dots[row] to the dot product of dO and O, for one granule. Eight lanes share a row, and each
// thread has four rows' loads in flight.
template <class T>
FA_DEVICE void take_dots(const BackwardParams& params, const Span& q, int head, int first,
                         float (&dots)[kStatsGranule]) {
  struct alignas(16) Vector {
    T x[8];
  };
  constexpr int kApart = kPassThreads / 8, kRows = kStatsGranule / kApart;
  const Pass& p = params.pass;
  const int own = threadIdx.x / 8;
  float sum[kRows] = {};
  for (int at = lane() % 8; 8 * at < p.value_dim; at += 8) {
    Vector out[kRows], dout[kRows];
    FA_UNROLL for (int i = 0; i < kRows; ++i) {
      const int position = min(first + own + i * kApart, q.length - 1);
      out[i] = reinterpret_cast<const Vector*>(q.row(p.out, position, head))[at];
      dout[i] = reinterpret_cast<const Vector*>(q.row(params.dout, position, head))[at];
    }
    FA_UNROLL for (int i = 0; i < 8 * kRows; ++i) {
      sum[i / 8] += float(out[i / 8].x[i % 8]) * float(dout[i / 8].x[i % 8]);
    }
  }
  FA_UNROLL for (int i = 0; i < kRows; ++i) {
    const float dot = sum_lanes<8>(sum[i]);
    if (lane() % 8 == 0) dots[own + i * kApart] = dot;
  }
}

FA_DEVICE void zero_key_rows(const Sum& sum, int block) {
  const int64_t first = int64_t{block} * kZeroedRows;
  const int rows = int(min(sum.heads * sum.rows - first, int64_t{kZeroedRows}));
  float4* to = reinterpret_cast<float4*>(sum.data + first * sum.width);
  for (int i = threadIdx.x; i < rows * sum.width / 4; i += kPassThreads) to[i] = {};
}

// Fills the scratch for one granule of one head: the LSE in base 2, delta, and a zero dQ. Blocks
// past the schedule zero dK and dV.
template <class T>
__global__ __launch_bounds__(kPassThreads,
                             4) void prepare(const __grid_constant__ BackwardParams params) {
  describe_kernel<SupportKernel<T, kPassThreads, kStatsGranule>, Role::kBackwardPrepare>();
  const Pass& p = params.pass;
  const Scratch& scratch = params.scratch;
  pdl_wait_and_launch();
  if (blockIdx.x == 0 && threadIdx.x < kScratchCounters) scratch.counters[threadIdx.x] = 0;
  const Sweep& sweep = scratch.sweep;
  for (int64_t i = int64_t{kPassThreads} * blockIdx.x + threadIdx.x; i < sweep.counters;
       i += int64_t{kPassThreads} * gridDim.x) {
    sweep.next_slice[i] = 0;
  }
  if (const int past = blockIdx.x - params.schedule.count; past >= 0) {
    zero_key_rows(scratch.dk, past);
    return zero_key_rows(scratch.dv, past);
  }
  const Work work = find_work(params.schedule, p.queries, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s{work.sequence, query_span(p, work.sequence)};
  if (work.first >= s.q.length) return;
  const int position = work.first + threadIdx.x;
  const int64_t index = lse_index(p, s.q, position, work.head);
  const bool has_row =
      threadIdx.x < kStatsGranule && position < s.q.length && !is_filler(s.index, p.batch);
  const float lse = has_row ? backward_lse(p.lse[index]) : infinity();

  __shared__ float dots[kStatsGranule];
  take_dots<T>(params, s.q, work.head, work.first, dots);
  const bool swept = sweep.next_slice &&
                     sweep.members.divide(s.index * p.heads + work.head) >= sweep.prepared_units;
  if (scratch.dq.data && !swept) {
    const int rows =
        min(ceil_div(s.q.length, kSumGranule) * kSumGranule - work.first, kStatsGranule);
    float4* to = reinterpret_cast<float4*>(dq_pieces(params, s, work.head, work.first));
    for (int i = threadIdx.x; i < rows * scratch.dq.width / 4; i += kPassThreads) to[i] = {};
  }
  const bool clamps = __syncthreads_or(is_huge(lse));

  if (threadIdx.x >= kStatsGranule) return;
  float delta = 0;
  if (position < s.q.length) {
    if (has_row) delta = dots[threadIdx.x] - (params.dlse ? params.dlse[index] : 0);
    if (params.delta) params.delta[index] = delta;
  }
  const int64_t place = stats_start(params, s, work.head) + position;
  scratch.lse[place] = with_clamp_bit(lse, clamps);
  scratch.minus_delta[place] = -delta;
}

// Scales the summed gradients and writes them in their own type. A warp takes 16 rows. Where a
// sum has several heads for each of the gradient's, it adds them in order.
template <class T>
__global__ __launch_bounds__(kPassThreads) void convert(
    const __grid_constant__ ConvertParams params) {
  describe_kernel<SupportKernel<T, kPassThreads, kStatsGranule>, Role::kConvert>();
  const Pass& p = params.pass;
  int which = 0, index = blockIdx.x;
  while (index >= params.gradients[which].schedule.count) {
    index -= params.gradients[which++].schedule.count;
  }
  const Conversion& own = params.gradients[which];
  const bool of_keys = which > 0;
  const Axis& axis = of_keys ? p.keys : p.queries;
  pdl_wait_and_launch();
  const Work work = find_work(own.schedule, axis, p.batch, index);
  if (!work.exists) return;
  const Span span =
      of_keys ? find_sequence<kNoCache>(p, work.sequence).k : query_span(p, work.sequence);
  const int first = work.first + 16 * warp();
  if (first >= span.length) return;
  if (const Sweep& sweep = params.sweep; sweep.next_slice && !of_keys) {
    const int task =
        (work.sequence * p.heads + work.head) * sweep.granules.value + first / kSumGranule;
    if (task < sweep.converted[task - sweep.blocks.divide(task) * sweep.blocks.value]) return;
  }
  const int parts = own.schedule.heads.divide(own.from.heads);
  const float* pieces =
      sum_pieces(own.from, axis, {axis, work.sequence, span}, work.head * parts, first);
  for (int column = 0; column < own.width; column += 32, pieces += 16 * 32) {
    Accumulator<32> sum;
    if (own.from.vectors) {
      FA_UNROLL for (int i = 0; i < 4; ++i) {
        const auto [a, b, c, d] = reinterpret_cast<const float4*>(pieces)[32 * i + lane()];
        float* x = sum.x + 4 * i;
        x[0] = a, x[1] = b, x[2] = c, x[3] = d;
      }
    } else {
      sum.fill(0);
      FA_ROLLED for (int part = 0; part < parts; ++part) {
        const float* from = pieces + part * own.from.rows * own.from.width + lane();
        FA_UNROLL for (int i = 0; i < 16; ++i) sum.x[i] += from[32 * i];
      }
    }
    write_rows<T>(own.to, span, work.head, first, column, own.width, sum, own.factor);
  }
}

}  // namespace fa::support
