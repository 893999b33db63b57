// The Turing backward: the steps of the portable one, in smaller tiles that arrive through
// registers.
#include "portable/backward_keys.cuh"
#include "turing/load.cuh"
#include "turing/tiles.h"

namespace fa::turing {

using portable::columns;
using portable::multiply_add;
using portable::registers;
using portable::rows;
using portable::WarpShare;

template <class V>
struct BackwardKeys : V {
  static constexpr BackwardTile kTile = backward_tile(V::kHeadDim);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  using ScoreShare = WarpShare<kQueries, kKeys, kTile.warps, kTile.down.scores>;
  using KeyShare = WarpShare<kKeys, V::kHeadDim, kTile.warps, kTile.down.dkv>;
  using DqShare = WarpShare<kQueries, V::kHeadDim, kTile.warps, kTile.down.dq>;

  using KeyTile = Tile<kKeys, 2 * V::kHeadDim>;
  using QueryTile = Tile<kQueries, 2 * V::kHeadDim>;
  struct Storage {
    KeyTile k, v;
    QueryTile q[1], dout[1];  // one stage; the next is in registers
    Tile<kQueries, 2 * kKeys> p, ds;
  };
  static_assert(sizeof(Storage) <= kSharedBytes, "The tiles fit a Turing SM.");
};

// A block keeps a tile of K and V and their gradients, and streams Q and dO of its group past it.
template <class C>
__global__ __launch_bounds__(C::kThreads) void backward_keys(
    const __grid_constant__ BackwardParams params) {
  describe_kernel<C, Role::kTuringBackwardKeys>();
  constexpr int kQueries = C::kQueries, kThreads = C::kThreads;
  auto& shared = shared_storage<typename C::Storage>();
  const Problem& p = params.problem;

  const Work work = find_work(params.schedule, p.keys, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  if (work.first >= s.k.length) return;
  const Range keys{work.first, work.first + C::kKeys}, inside = Band(p, s).queries_of_all(keys);
  const TileRange tiles = TileRange::covering<kQueries>(Band(p, s).queries_of(keys));

  const int first_head = work.head * params.members, kv_head = p.group.divide(first_head);
  QueryRow next{tiles.begin + (tiles.count - 1) * kQueries, first_head};
  InFlight<kThreads, typename C::QueryTile> q, dout;
  const auto fetch_next = [&] {
    load_rows<kThreads>(q, p.q, s.q, next.head, next.position, p.head_dim);
    load_rows<kThreads>(dout, params.dout, s.q, next.head, next.position, p.value_dim);
  };
  if (tiles.count > 0) {
    InFlight<kThreads, typename C::KeyTile> k, v;
    load_rows<kThreads>(k, p.k, s.k, kv_head, work.first, p.head_dim);
    load_rows<kThreads>(v, p.v, s.k, kv_head, work.first, p.value_dim);
    fetch_next();
    k.store(shared.k);
    v.store(shared.v);
  }

  const int own_warp = warp();
  const typename C::ScoreShare of_scores(own_warp);
  const auto [row, column] = typename C::KeyShare(own_warp);
  typename C::KeyShare::Sum dk = {}, dv = {};
  for (bool more = tiles.count > 0; more;) {
    const QueryRow now = next;
    if (++next.head == first_head + params.members) next = {now.position - kQueries, first_head};
    more = next.position >= tiles.begin;
    q.store(shared.q[0]);
    dout.store(shared.dout[0]);
    __syncthreads();
    const auto stats_of = [&](int, const QueryRow(&own)[2]) { return RowStats(params, s, own); };
    portable::ScoreTile<C, decltype(stats_of)>(p, shared, 0, s, now, work.first, of_scores,
                                               stats_of)
        .compute(!inside.holds(now.position, kQueries));
    // The last step loads its own rows again, so that no branch keeps the old ones in registers.
    if (!more) next = now;
    fetch_next();
    __syncthreads();
    multiply_add<fp16, kQueries>(dv, columns(shared.p, row), columns(shared.dout[0], column));
    multiply_add<fp16, kQueries>(dk, columns(shared.ds, row), columns(shared.q[0], column));
    __syncthreads();
    if (!params.scratch.dq.data) continue;
    portable::PendingDq<C> dq;
    dq.compute(params, shared, s, now, typename C::DqShare(own_warp));
    dq.add();
  }

  FA_UNROLL for (int m = 0; m < C::KeyShare::kFragments; ++m) {
    const int first = work.first + row + 16 * m;
    write_key_rows<fp16, KeyGradient::kDk>(params, s, first_head, first, column, dk[m]);
    write_key_rows<fp16, KeyGradient::kDv>(params, s, first_head, first, column, dv[m]);
  }
}

template <class V>
struct BackwardQueries : V {
  static constexpr ForwardTile kTile = kBackwardQueriesTile;
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;

  using KeyTile = Tile<kKeys, 2 * V::kHeadDim>;
  struct Storage {
    Tile<kQueries, 2 * V::kHeadDim> q, dout;
    KeyTile k, v;
  };
  static_assert(sizeof(Storage) <= kSharedBytes, "The tiles fit a Turing SM.");
};

// dQ for a deterministic call. A block owns its query rows, and computes the scores again.
template <class C>
__global__ __launch_bounds__(C::kThreads) void backward_queries(
    const __grid_constant__ BackwardParams params) {
  describe_kernel<C, Role::kTuringBackwardQueries>();
  constexpr int kDim = C::kHeadDim, kKeys = C::kKeys, kThreads = C::kThreads;
  auto& shared = shared_storage<typename C::Storage>();
  const Problem& p = params.problem;

  const Work work = find_work(params.schedule, p.queries, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  if (work.first >= s.q.length * p.group.value) return;
  const FoldedQueries queries{p.group, work.head, work.first};
  const Band band(p, s);
  const TileRange tiles =
      TileRange::covering<kKeys>(band.keys_of(queries.positions(0, C::kQueries)));
  const int end = tiles.begin + tiles.count * kKeys;

  InFlight<kThreads, typename C::KeyTile> k, v;
  const auto fetch = [&](int key) {
    load_rows<kThreads>(k, p.k, s.k, work.head, key, p.head_dim);
    load_rows<kThreads>(v, p.v, s.k, work.head, key, p.value_dim);
  };
  if (tiles.count > 0) {
    fetch(tiles.begin);
    copy_queries<kThreads>(shared.q, queries, p.q, s.q, p.head_dim);
    copy_queries<kThreads>(shared.dout, queries, params.dout, s.q, p.value_dim);
  }

  const int row = 16 * warp();
  QueryRow own[2];
  queries.own_rows(own, row);
  const RowStats stats(params, s, own);
  const RowMask mask = query_mask(band, own);
  const ScoreModifier modifier(p, s, own);
  Accumulator<kDim> dq[1] = {};
  for (int key = tiles.begin; key < end; key += kKeys) {
    k.store(shared.k);
    v.store(shared.v);
    if (key + kKeys < end) fetch(key + kKeys);
    __syncthreads();
    Accumulator<kKeys> scores[1] = {}, grads[1] = {};
    multiply_add<fp16, kDim>(scores, rows(shared.q, row), rows(shared.k));
    multiply_add<fp16, kDim>(grads, rows(shared.dout, row), rows(shared.v));
    portable::score_gradient<C::kModified>(p, scores[0], grads[0], stats, modifier, key,
                                           !mask.sees_all(key, kKeys),
                                           [&] { mask.hide(scores[0], key); });
    const OperandOf<fp16, kKeys> ds = to_operand<fp16>(grads[0]);
    multiply_add<fp16, kKeys>(dq, registers(&ds), columns(shared.k));
    __syncthreads();
  }
  write_dq<fp16>(params, s.q, own, dq[0]);
}

template <class V>
struct BackwardKernels {
  static void add() {
    instantiate(backward_keys<BackwardKeys<V>>);
    // One dQ kernel is enough: the modified one serves plain scores too.
    if constexpr (V::kModified == bool(FA_MODIFIED)) {
      using Queries = BackwardQueries<V>;
      instantiate(backward_queries<Queries>);
    }
  }
};

static const bool kAdded = add_variants<BackwardKernels>();

}  // namespace fa::turing
