// The main portable backward. A block keeps a tile of K and V and their gradients, and streams Q
// and dO of every head in its group. P and dS pass through shared memory, so that each product can
// spread the warps as suits its shape. dQ is added to an fp32 buffer.
//
// For each tile of queries:
//   1. S = Q K^T;
//   2. dP = dO V^T, and P and dS go to shared memory (score_tile.cuh);
//   3. dV += P^T dO, dK += dS^T Q, and dQ = dS K.
//
// An SM holds one block, so its tensor cores would idle while all warps add dQ. With two stages of
// Q, half of the warps therefore take dQ before dK. With one stage, dQ comes last to cover the next
// load, and is added during the next step 1. Turing has its second stage in registers.
#pragma once

#include "portable/backward/score_tile.cuh"
#include "portable/backward/steps.cuh"
#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "portable/tiles.h"
#include "shared/instances.cuh"
#include "shared/query_parts.cuh"

namespace fa::portable {

// One warp's share of a Rows x Columns result.
template <int Rows, int Columns, int Warps, int Down>
struct WarpShare {
  static constexpr int kFragments = Rows / Down / 16, kColumns = Columns / (Warps / Down);
  static_assert(kFragments > 0 && kColumns % 16 == 0, "A warp's share is made of 16 x 16 pieces.");
  using Sum = Accumulator<kColumns>[kFragments];

  int row, column;

  FA_DEVICE explicit WarpShare(unsigned warp)
      : row(warp % Down * kFragments * 16), column(warp / Down * kColumns) {}
};

template <class V, Room In>
struct BackwardKeys : V {
  static constexpr BackwardTile kTile = backward_tile(V::kHeadDim, In);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  static constexpr int kStages = backward_stages(V::kHeadDim, In);
  static constexpr bool kTuring = In == Room::kTuring, kDefersDq = kStages == 1 && !kTuring;
  using ScoreShare = WarpShare<kQueries, kKeys, kTile.warps, kTile.down.scores>;
  using KeyShare = WarpShare<kKeys, V::kHeadDim, kTile.warps, kTile.down.dkv>;
  using DqShare = WarpShare<kQueries, V::kHeadDim, kTile.warps, kTile.down.dq>;

  using QueryTile = Tile<kQueries, 2 * V::kHeadDim>;
  struct Tiles {
    Tile<kKeys, 2 * V::kHeadDim> k, v;
    QueryTile q[kStages], dout[kStages];
    Tile<kQueries, 2 * kKeys> p, ds;
  };
  struct TilesAndStats : Tiles {
    float stats[kStages][2][kQueries];  // the LSE, and minus delta
  };
  using Storage = std::conditional_t<kTuring, Tiles, TilesAndStats>;
};

// A warp's share of one tile's dQ, from its product until it has been added to the sum.
template <class C>
class PendingDq {
  using Share = typename C::DqShare;

 public:
  FA_DEVICE void compute(const BackwardParams& params, typename C::Storage& shared,
                         const PaddedSpan& q, QueryRow first, Share share) {
    const int position = first.position + share.row;
    to_ = sum_pieces(params.scratch.dq, params.pass.queries, q, first.head, position) +
          16 * share.column;
    rows_ = q.span.length - position;
    for (auto& fragment : dq_) fragment.fill(0);
    multiply_add<typename C::Element, C::kKeys>(dq_, rows(shared.ds, share.row),
                                                columns(shared.k, share.column));
  }

  // Calls product(meanwhile), which has so many steps and changes `progress` in each, and adds dQ
  // during them. Additions under a condition would cut the product into pieces, so a share that
  // lacks rows is added before it.
  template <int Steps, class Product>
  FA_DEVICE void add_during(const float& progress, Product product) const {
    constexpr int kEach = Share::kColumns / 2, kAll = Share::kFragments * kEach;
    if (rows_ <= 16 * (Share::kFragments - 1)) {
      add();
      return product(Nothing{});
    }
    const unsigned unforeseen_zero = opaque(rows_) >> 31;
    product([&](int k) {
      // ptxas would move all additions to the front, so their address seems to need the product.
      const unsigned zero = k > 0 ? __float_as_uint(progress) & unforeseen_zero : 0;
      FA_UNROLL for (int i = 0; i < kAll; ++i) {
        if (i * Steps / kAll != k) continue;
        atomicAdd(pieces(i / kEach) + (lane() | zero) + i % kEach * 32,
                  dq_[i / kEach].x[i % kEach]);
      }
    });
  }

  FA_DEVICE void add() const {
    FA_UNROLL for (int m = 0; m < Share::kFragments; ++m) {
      if (16 * m < rows_) add_pieces(pieces(m), 0, dq_[m]);
    }
  }

 private:
  FA_DEVICE float* pieces(int m) const { return to_ + 16 * m * C::kHeadDim; }

  typename Share::Sum dq_ = {};
  float* to_ = nullptr;
  int rows_ = 0;  // that exist, from the share's first
};

// Starts to load the LSE and delta of one head's queries into a stage.
template <class C>
FA_DEVICE void fetch_stats(const BackwardParams& params, typename C::Storage& shared, int stage,
                           const PaddedSpan& q, QueryRow first) {
  const unsigned own = 4 * opaque(threadIdx.x) % (2 * C::kQueries);
  const float* from = (own < C::kQueries ? params.scratch.lse : params.scratch.minus_delta) +
                      stats_start(params, q, first.head) + first.position + own % C::kQueries;
  // A predicate, since a branch would cut the product around this in two.
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
      :
      : "r"(cute::cast_smem_ptr_to_uint(&shared.stats[stage][0][0] + own)), "l"(from),
        "r"(int(threadIdx.x < C::kQueries / 2 && first.position < q.span.length)));
}

template <class C>
__global__ __launch_bounds__(C::kThreads) void backward_keys(
    const __grid_constant__ BackwardParams params) {
  describe_kernel<C, kHas<C, kBlockMask> ? Role::kMaskedKeys : Role::kBackwardKeys>();
  using T = typename C::Element;
  constexpr int kQueries = C::kQueries, kThreads = C::kThreads;
  auto& shared = shared_storage<typename C::Storage>();
  const Pass& p = params.pass;

  const Work work = find_work(params.schedule, p.keys, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence<kNoCache>(p, work.sequence);
  if (work.first >= s.k.length) return;
  const Range keys{work.first, work.first + C::kKeys}, inside = Band(p, s).queries_of_all(keys);
  const StreamedQueries<kQueries> streamed(params, work, s, C::kKeys);
  if (streamed.idle) return;
  const int first_head = streamed.first_head, kv_head = p.group.divide(first_head);
  const PaddedSpan padded(p.queries, s.index, s.q);
  QuerySteps<C> next(params, s, streamed, work.first);
  InFlight<kThreads, typename C::QueryTile> q, dout;
  // Past the last step, it loads zeros.
  const auto fetch_next = [&](int stage) {
    const int position = next.done() ? s.q.length : next.step().first, head = next.step().head;
    load_rows<kThreads>(q.to(shared.q[stage]), p.q, s.q, head, position, p.head_dim);
    load_rows<kThreads>(dout.to(shared.dout[stage]), params.dout, s.q, head, position, p.value_dim);
    if constexpr (!C::kTuring) fetch_stats<C>(params, shared, stage, padded, {position, head});
    cp_async_fence();
  };
  if (!next.done()) {
    load_rows<kThreads>(shared.k, p.k, s.k, kv_head, work.first, p.head_dim);
    load_rows<kThreads>(shared.v, p.v, s.k, kv_head, work.first, p.value_dim);
    fetch_next(0);
  }

  const int own_warp = warp();
  const typename C::ScoreShare of_scores(own_warp);
  const typename C::KeyShare of_keys(own_warp);
  typename C::KeyShare::Sum dk = {}, dv = {};
  PendingDq<C> dq;
  for (int stage = 0; !next.done(); stage ^= C::kStages - 1) {
    const Step step = next.step();
    const QueryRow now{step.first, step.head};
    next.advance();
    q.land(shared.q[stage]);
    dout.land(shared.dout[stage]);
    cp_async_wait<0>();
    __syncthreads();
    const auto stats_of = [&](int row, const QueryRow(&own)[2]) {
      if constexpr (C::kTuring) {
        return RowStats(params, s, own);
      } else {
        RowStats stats;
        FA_UNROLL for (int r = 0; r < 2; ++r) {
          stats.lse[r] = shared.stats[stage][0][row + fragment_row(r)];
          stats.delta[r] = -shared.stats[stage][1][row + fragment_row(r)];
        }
        return stats;
      }
    };
    ScoreTile<C, decltype(stats_of)> tile(params, shared, stage, s, step, work.first, of_scores,
                                          stats_of);
    const bool at_edge = !inside.holds(now.position, kQueries);
    if constexpr (C::kDefersDq) {
      tile.compute(at_edge, [&](auto& scores, auto product) {
        dq.template add_during<C::kHeadDim / 16>(scores[0].x[0], product);
      });
    } else {
      tile.compute(at_edge);
    }
    __syncthreads();
    const auto compute_dq = [&] {
      dq = {};
      if (params.scratch.dq.data)
        dq.compute(params, shared, padded, now, typename C::DqShare(own_warp));
    };
    multiply_add<T, kQueries>(dv, columns(shared.p, of_keys.row),
                              columns(shared.dout[stage], of_keys.column), [&](int k) {
                                if (!C::kDefersDq && k == 1) fetch_next(stage ^ C::kStages - 1);
                              });
    // Warps four apart share a tensor core.
    const bool dq_first = C::kStages == 2 && own_warp & 4;
    if (dq_first) compute_dq(), dq.add();
    multiply_add<T, kQueries>(dk, columns(shared.ds, of_keys.row),
                              columns(shared.q[stage], of_keys.column));
    if constexpr (C::kStages == 1) __syncthreads();
    if constexpr (C::kDefersDq) {
      fetch_next(0);
      compute_dq();
    } else if (!dq_first) {
      compute_dq(), dq.add();
    }
  }
  if (C::kDefersDq) dq.add();
  cp_async_wait<0>();

  FA_UNROLL for (int m = 0; m < C::KeyShare::kFragments; ++m) {
    const int first = work.first + of_keys.row + 16 * m;
    write_key_rows<T, KeyGradient::kDk>(params, s, first_head, first, of_keys.column, dk[m]);
    write_key_rows<T, KeyGradient::kDv>(params, s, first_head, first, of_keys.column, dv[m]);
  }
}

}  // namespace fa::portable
