// The Turing forward. A warp keeps its rows of Q in registers, and the block streams K and V
// through one buffer each: V is in flight during the first product, and the next K during the
// second.
#include "portable/mma.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"
#include "turing/load.cuh"
#include "turing/tiles.h"

namespace fa::turing {

using portable::columns;
using portable::multiply_add;
using portable::registers;
using portable::rows;

template <class V, bool Decode>
struct Forward : V {
  static constexpr ForwardTile kTile =
      Decode ? kDecodeTile : forward_tile(V::kHeadDim, V::kModified);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  static constexpr int kFragments = kQueries / kTile.warps / 16;
  // Decode is bound by memory, so one kernel serves plain and modified scores.
  static constexpr bool kModifies = V::kModified || Decode;
  static constexpr Role kRole = Decode ? Role::kTuringDecode : Role::kTuringForward;

  using KeyTile = Tile<kKeys, 2 * V::kHeadDim>;
  union Storage {
    Tile<kQueries, 2 * V::kHeadDim> q;
    struct {
      KeyTile k, v;
    } stream;
  };
  static_assert(sizeof(Storage) <= kSharedBytes, "The tiles fit a Turing SM.");
};

template <class C>
__global__ __launch_bounds__(C::kThreads) void forward(
    const __grid_constant__ ForwardParams params) {
  describe_kernel<C, C::kRole>();
  constexpr int kDim = C::kHeadDim, kKeys = C::kKeys, kFragments = C::kFragments;
  auto& shared = shared_storage<typename C::Storage>();
  const Problem& p = params.problem;

  const Work work = find_block_work(params, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  if (work.first >= s.q.length * p.group.value) return;
  const FoldedQueries queries{p.group, work.head, work.first};
  const Band band(p, s);
  const Range keys = band.keys_of(queries.positions(0, C::kQueries));
  const TileRange tiles = TileRange::covering<kKeys>(keys, params.key_alignment)
                              .template part<kKeys>(work.part.index, work.part.count);
  const int end = tiles.begin + tiles.count * kKeys;

  InFlight<C::kThreads, typename C::KeyTile> next;
  KeyLoader<C::kThreads, typename C::KeyTile> loader(p.cache, s.k, queries.kv_head, keys.begin);
  const int first_row = warp() * kFragments * 16;
  OperandOf<fp16, kDim> q[kFragments];
  if (tiles.count > 0) {
    loader.look_up(tiles.begin);
    loader.load(next, p.k, tiles.begin, p.head_dim);
    copy_queries<C::kThreads>(shared.q, queries, p.q, s.q, p.head_dim);
    __syncthreads();
    FA_UNROLL for (int m = 0; m < kFragments; ++m) load_operand(q[m], shared.q, first_row + 16 * m);
    __syncthreads();
  }

  const Range inside = band.keys_of_all(queries.positions(first_row, first_row + kFragments * 16));
  Accumulator<kDim> out[kFragments] = {};
  Softmax softmax[kFragments];
  ScoreModifier modifier[kFragments];
  FA_UNROLL for (int m = 0; m < kFragments; ++m) {
    QueryRow own[2];
    queries.own_rows(own, first_row + 16 * m);
    if constexpr (C::kModifies) modifier[m] = ScoreModifier(p, s, own);
  }

  // Each barrier publishes one buffer, and shows that every warp is done with the other.
  for (int key = tiles.begin; key < end; key += kKeys) {
    next.store(shared.stream.k);
    loader.load(next, p.v, key, p.value_dim);
    loader.look_up(key + kKeys);
    __syncthreads();
    Accumulator<kKeys> scores[kFragments] = {};
    multiply_add<fp16, kDim>(scores, registers(q), rows(shared.stream.k));

    OperandOf<fp16, kKeys> weights[kFragments];
    FA_UNROLL for (int m = 0; m < kFragments; ++m) {
      if constexpr (C::kModifies) modifier[m].apply(p, scores[m], key);
      if (!inside.holds(key, kKeys)) {
        QueryRow own[2];
        queries.own_rows(own, opaque(first_row) + 16 * m);
        query_mask(band, own).hide(scores[m], key);
      }
      if constexpr (C::kModifies) {
        softmax[m].update(scores[m], Unscaled{}).apply(out[m]);
        modifier[m].drop(p, scores[m], key);
      } else {
        softmax[m].update(scores[m], p.scale * kLog2e).apply(out[m]);
      }
      weights[m] = to_operand<fp16>(scores[m]);
    }

    next.store(shared.stream.v);
    if (key + kKeys < end) loader.load(next, p.k, key + kKeys, p.head_dim);
    __syncthreads();
    multiply_add<fp16, kKeys>(out, registers(weights), columns(shared.stream.v));
  }

  FA_UNROLL for (int m = 0; m < kFragments; ++m) {
    QueryRow own[2];
    queries.own_rows(own, first_row + 16 * m);
    write_output<fp16>(params, s, work.part, own, out[m], softmax[m], p.modifiers.dropout_gain);
  }
}

template <class V>
struct ForwardKernels {
  static void add() {
    instantiate(forward<Forward<V, false>>);
    if constexpr (!V::kModified) instantiate(forward<Forward<V, true>>);
  }
};

static const bool kAdded = add_variants<ForwardKernels>();

}  // namespace fa::turing
