// The main portable backward. A block keeps a tile of K and V and their gradients, and streams Q
// and dO of every head in its group. P and dS pass through shared memory, so that each product can
// spread the warps as suits its shape. dQ is added to an fp32 buffer.
#pragma once

#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "portable/score_gradient.cuh"
#include "portable/tiles.h"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"

namespace fa::portable {

// One warp's share of a Rows x Columns result.
template <int Rows, int Columns, int Warps, int Down>
struct WarpShare {
  static constexpr int kFragments = Rows / Down / 16, kColumns = Columns / (Warps / Down);
  static_assert(kFragments > 0 && kColumns % 16 == 0, "A warp's share is made of 16 x 16 pieces.");
  using Sum = Accumulator<kColumns>[kFragments];

  static FA_DEVICE int row() { return warp() % Down * kFragments * 16; }
  static FA_DEVICE int column() { return warp() / Down * kColumns; }
};

template <class V, bool Small>
struct BackwardKeys : V {
  static constexpr BackwardTile kTile = backward_tile(V::kHeadDim, Small);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  static constexpr int kStages = backward_stages(V::kHeadDim, Small);
  using ScoreShare = WarpShare<kQueries, kKeys, kTile.warps, kTile.down.scores>;
  using KeyShare = WarpShare<kKeys, V::kHeadDim, kTile.warps, kTile.down.dkv>;
  using DqShare = WarpShare<kQueries, V::kHeadDim, kTile.warps, kTile.down.dq>;

  struct Storage {
    Tile<kKeys, 2 * V::kHeadDim> k, v;
    Tile<kQueries, 2 * V::kHeadDim> q[kStages], dout[kStages];
    Tile<kQueries, 2 * kKeys> p, ds;
  };
};

// Fills the tiles of P and dS for one head's queries from `first_query`.
template <class C>
FA_DEVICE void compute_scores(const BackwardParams& params, typename C::Storage& shared, int stage,
                              const Sequence& s, int head, int first_query, int first_key,
                              bool at_edge) {
  using T = typename C::Element;
  using Share = typename C::ScoreShare;
  const Problem& p = params.problem;
  const int row = Share::row(), column = Share::column(), key = first_key + column;
  QueryRow own[Share::kFragments][2];
  RowStats stats[Share::kFragments];
  FA_UNROLL for (int m = 0; m < Share::kFragments; ++m) {
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      own[m][r] = {first_query + row + 16 * m + fragment_row(r), head};
    }
    stats[m] = RowStats(params, s, own[m]);
  }
  typename Share::Sum scores = {}, grads = {};
  multiply_add<T, C::kHeadDim>(scores, rows(shared.q[stage], row), rows(shared.k, column));
  multiply_add<T, C::kHeadDim>(grads, rows(shared.dout[stage], row), rows(shared.v, column));
  FA_UNROLL for (int m = 0; m < Share::kFragments; ++m) {
    ScoreModifier modifier;
    if constexpr (C::kModified) modifier = ScoreModifier(p, s, own[m]);
    score_gradient<C::kModified>(p, scores[m], grads[m], stats[m], modifier, key, at_edge,
                                 [&] { query_mask(Band(p, s), own[m]).hide(scores[m], key); });
    store_fragment<T>(shared.p, row + 16 * m, column, scores[m]);
    store_fragment<T>(shared.ds, row + 16 * m, column, grads[m]);
  }
}

template <class C>
FA_DEVICE void add_dq(const BackwardParams& params, typename C::Storage& shared, const Sequence& s,
                      int head, int first_query) {
  using Share = typename C::DqShare;
  typename Share::Sum dq = {};
  multiply_add<typename C::Element, C::kKeys>(dq, rows(shared.ds, Share::row()),
                                              columns(shared.k, Share::column()));
  FA_UNROLL for (int m = 0; m < Share::kFragments; ++m) {
    const int position = first_query + Share::row() + 16 * m;
    if (position >= s.q.length) break;
    add_pieces(dq_pieces(params, s, head, position), Share::column(), dq[m]);
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads) void backward_keys(
    const __grid_constant__ BackwardParams params) {
  describe_kernel<C, Role::kPortableBackwardKeys>();
  using T = typename C::Element;
  using Share = typename C::KeyShare;
  constexpr int kQueries = C::kQueries, kThreads = C::kThreads;
  auto& shared = shared_storage<typename C::Storage>();
  const Problem& p = params.problem;

  const Work work = find_work(params.schedule, p.keys, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  if (work.first >= s.k.length) return;
  const Range keys{work.first, work.first + C::kKeys}, inside = Band(p, s).queries_of_all(keys);
  const TileRange tiles = TileRange::covering<kQueries>(Band(p, s).queries_of(keys));

  // From the last queries to the first, so that causal blocks in flight read the same rows.
  const int first_head = work.head * params.members, kv_head = p.group.divide(first_head);
  QueryRow next{tiles.begin + (tiles.count - 1) * kQueries, first_head};
  const auto fetch_next = [&](int stage) {
    if (next.position < tiles.begin) return;
    load_rows<kThreads>(shared.q[stage], p.q, s.q, next.head, next.position, p.head_dim);
    load_rows<kThreads>(shared.dout[stage], params.dout, s.q, next.head, next.position,
                        p.value_dim);
    cp_async_fence();
  };
  if (tiles.count > 0) {
    load_rows<kThreads>(shared.k, p.k, s.k, kv_head, work.first, p.head_dim);
    load_rows<kThreads>(shared.v, p.v, s.k, kv_head, work.first, p.value_dim);
  }
  fetch_next(0);

  typename Share::Sum dk = {}, dv = {};
  const int row = Share::row(), column = Share::column();
  for (int stage = 0; next.position >= tiles.begin; stage ^= C::kStages - 1) {
    const QueryRow now = next;
    if (++next.head == first_head + params.members) next = {now.position - kQueries, first_head};
    cp_async_wait<0>();
    __syncthreads();
    if (C::kStages == 2) fetch_next(stage ^ 1);
    compute_scores<C>(params, shared, stage, s, now.head, now.position, work.first,
                      !inside.holds(now.position, kQueries));
    __syncthreads();
    multiply_add<T, kQueries>(dv, columns(shared.p, row), columns(shared.dout[stage], column));
    multiply_add<T, kQueries>(dk, columns(shared.ds, row), columns(shared.q[stage], column));
    if (C::kStages == 1) {
      __syncthreads();
      fetch_next(0);
    }
    if (params.scratch.dq.data) add_dq<C>(params, shared, s, now.head, now.position);
  }

  FA_UNROLL for (int m = 0; m < Share::kFragments; ++m) {
    const int first = work.first + row + 16 * m;
    write_key_rows<T, KeyGradient::kDk>(params, s, first_head, first, column, dk[m]);
    write_key_rows<T, KeyGradient::kDv>(params, s, first_head, first, column, dv[m]);
  }
}

}  // namespace fa::portable
