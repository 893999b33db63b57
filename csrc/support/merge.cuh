// The merge of split-K: joins the results over parts of the keys. A lane takes four columns of a
// row. Where the parts are many, several lanes share those, so that all loads are in flight at
// once.
#pragma once

#include <cfloat>

#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::support {

inline constexpr int kMergeWarps = 4, kPartsInFlight = 8;

FA_DEVICE int ceil_log2(int n) { return 32 - __clz(n - 1); }

// No filler is split. Saying so spares the search for its rows.
FA_DEVICE Span real_query_span(const Pass& p, int sequence) {
  __builtin_assume(0 <= sequence && sequence < p.batch && !is_filler(sequence, p.batch));
  return query_span(p, sequence);
}

// Four columns of one row, over some of its parts.
struct MergedColumns {
  float top = -FLT_MAX, sum = 0;
  float4 total{};

  FA_DEVICE void raise_to(float raised) {
    const float shrink = fast_exp2(top - raised);
    top = raised;
    sum *= shrink;
    total = {total.x * shrink, total.y * shrink, total.z * shrink, total.w * shrink};
  }

  FA_DEVICE void add(float factor, float4 x) {
    total = {total.x + factor * x.x, total.y + factor * x.y, total.z + factor * x.z,
             total.w + factor * x.w};
  }

  // The partial rows from `first` to before `end`, so many apart.
  FA_DEVICE void add_rows(const Partials& partials, int width, int column, int64_t first,
                          int64_t end, int64_t apart) {
    FA_ROLLED do {
      Weight weights[kPartsInFlight];
      float4 x[kPartsInFlight];
      float raised = top;
      FA_UNROLL for (int i = 0; i < kPartsInFlight; ++i) {
        const int64_t row = first + i * apart;
        weights[i] = row < end ? partials.weights[row] : Weight{-FLT_MAX, 0};
        x[i] =
            row < end ? *reinterpret_cast<float4*>(partials.out + row * width + column) : float4{};
        raised = fmaxf(raised, weights[i].max);
      }
      raise_to(raised);
      FA_UNROLL for (int i = 0; i < kPartsInFlight; ++i) {
        const float weight = fast_exp2(weights[i].max - top) * weights[i].sum;
        sum += weight;
        add(weight, x[i]);
      }
      first += kPartsInFlight * apart;
    }
    while (first < end);
  }

  // Joins what the lanes hold that are a multiple of `apart` apart.
  FA_DEVICE void join_lanes(int apart) {
    FA_ROLLED for (; apart < 32; apart *= 2) {
      const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, apart); };
      raise_to(fmaxf(top, other(top)));
      sum += other(sum);
      add(1, {other(total.x), other(total.y), other(total.z), other(total.w)});
    }
  }
};

// This warp's pieces of a sequence's rows. A piece has as many columns as a warp takes at once.
template <class T>
FA_DEVICE void merge_rows(const ForwardParams& params, const Split& split, unsigned first_piece,
                          unsigned warps) {
  const Pass& p = params.pass;
  const Span q = real_query_span(p, split.sequence);
  const int rows = q.length * p.heads;
  // As logarithms: the lanes that a row's columns need, and how many of those a piece has. It has
  // fewer where the other lanes can take further parts, as long as there are warps to spare.
  const int of_row = ceil_log2(p.value_dim / 4);
  const int sharing = min(ceil_log2(ceil_div(split.parts, kPartsInFlight)), 4);
  const int spare = max(31 - __clz(warps) - ceil_log2(rows), 0);
  const int across = clamp(of_row - spare, min(5 - sharing, of_row), min(of_row, 5));
  const int own_part = lane() >> across, own_vector = lane() - (own_part << across);
  const unsigned pieces = unsigned(rows) << (of_row - across);
  FA_ROLLED for (unsigned piece = first_piece; piece < pieces; piece += warps) {
    const int row = piece >> (of_row - across);
    const int column = 4 * (((piece << across) + own_vector) & ((1 << of_row) - 1));
    const bool exists = column < p.value_dim;
    MergedColumns merged;
    merged.add_rows(
        params.partials, p.value_dim, column, split.first_row + row + int64_t{own_part} * rows,
        exists ? split.first_row + split.parts * rows : 0, int64_t{rows} << (5 - across));
    merged.join_lanes(1 << across);
    const auto [top, sum, total] = merged;
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    const int position = unsigned(row) / p.heads, head = row - position * p.heads;
    if (!exists || own_part > 0) continue;
    *reinterpret_cast<uint2*>(q.row(p.out, position, head) + 2 * column) = {
        to_pair<T>(total.x * factor, total.y * factor),
        to_pair<T>(total.z * factor, total.w * factor)};
    if (p.lse && column == 0) {
      p.lse[lse_index(p, q, position, head)] = natural_lse(params, {top, sum});
    }
  }
}

// schedule.heads is the number of Splits, and schedule.count that of the blocks for each. Adjacent
// blocks take different Splits, since they start together on whichever SM is free first.
template <class T>
__global__ __launch_bounds__(32 * kMergeWarps,
                             6) void merge(const __grid_constant__ ForwardParams params) {
  describe_kernel<SupportKernel<T, 32 * kMergeWarps, kMergeWarps>, Role::kMerge>();
  const Divisor& splits = params.schedule.heads;
  const int block = splits.divide(blockIdx.x), index = blockIdx.x - block * splits.value;
  pdl_wait_and_launch();
  const Split split = params.partials.fixed_parts.value > 1
                          ? fixed_split(params, index, real_query_span(params.pass, index).length)
                          : split_of(params.partials, index);
  if (split.parts == 1) return;
  merge_rows<T>(params, split, block * kMergeWarps + warp(), params.schedule.count * kMergeWarps);
}

}  // namespace fa::support
