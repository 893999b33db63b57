// The portable forward. A block keeps a tile of Q and streams K and V through one buffer each:
// V loads during the first product and the next K during the second.
#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "portable/short_tiles.cuh"
#include "portable/tiles.h"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"

namespace fa::portable {

// Short is the number of rows in a tile for short sequences, or 0.
template <class V, bool Small, int Short = 0>
struct Forward : V {
  static constexpr ForwardTile kTile =
      Short ? short_tile(Short) : forward_tile(V::kHeadDim, V::kModified, Small);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  static constexpr int kFragments = kQueries / kTile.warps / 16;
  // Short sequences are bound by memory, so one kernel serves plain and modified scores.
  static constexpr bool kShort = Short > 0, kModifies = V::kModified || kShort;
  static constexpr int kBlocks =
      kShort ? 65536 / kThreads / short_forward_registers(V::kHeadDim) : 0;

  struct Storage {
    Tile<kQueries, 2 * V::kHeadDim> q;
    Tile<kKeys, 2 * V::kHeadDim> k, v;
  };
};

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void forward(
    const __grid_constant__ ForwardParams params) {
  describe_kernel<C, C::kShort ? Role::kPortableShort : Role::kPortableForward>();
  using T = typename C::Element;
  constexpr int kDim = C::kHeadDim, kKeys = C::kKeys, kFragments = C::kFragments;
  auto& shared = shared_storage<typename C::Storage>();
  const Problem& p = params.problem;

  const Work work = find_query_work(p, p.queries, params.schedule, params.partials, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  if (work.first >= s.q.length * p.group.value) return;
  const Part part = work.part;
  const FoldedQueries queries{p.group, work.head, work.first};
  const Band band(p, s);
  const Range keys = band.keys_of(queries.positions(0, C::kQueries));
  const TileRange tiles = TileRange::covering<kKeys>(keys, params.key_alignment)
                              .template part<kKeys>(part.index, part.count);
  const int end = tiles.begin + tiles.count * kKeys;

  const auto fetch = [&](auto& tile, const Tensor& from, int key, int width) {
    load_keys<C::kThreads>(tile, p.cache, from, s.k, queries.kv_head, key,
                           C::kModifies ? keys.begin : 0, width);
    cp_async_fence();
  };
  if (tiles.count > 0) {
    queries.load<C::kThreads>(shared.q, p.q, s.q, p.head_dim);
    fetch(shared.k, p.k, tiles.begin, p.head_dim);
    if (C::kShort) fetch(shared.v, p.v, tiles.begin, p.value_dim);
  }

  const int first_row = warp() * kFragments * 16;
  const Range inside = band.keys_of_all(queries.positions(first_row, first_row + kFragments * 16));
  Accumulator<kDim> out[kFragments] = {};
  Softmax softmax[kFragments];
  ScoreModifier modifier[kFragments];
  FA_UNROLL for (int m = 0; m < kFragments; ++m) {
    QueryRow own[2];
    queries.own_rows(own, first_row + 16 * m);
    if constexpr (C::kModifies) modifier[m] = ScoreModifier(p, s, own);
  }

  for (int key = tiles.begin; key < end; key += kKeys) {
    cp_async_wait<0>();
    __syncthreads();
    if (!C::kShort || key != tiles.begin) fetch(shared.v, p.v, key, p.value_dim);
    Accumulator<kKeys> scores[kFragments] = {};
    multiply_add<T, kDim>(scores, rows(shared.q, first_row), rows(shared.k));

    cp_async_wait<0>();
    __syncthreads();
    if (key + kKeys < end) fetch(shared.k, p.k, key + kKeys, p.head_dim);
    if constexpr (C::kModifies) {
      FA_UNROLL for (int m = 0; m < kFragments; ++m) modifier[m].apply(p, scores[m], key);
    }
    if (!inside.holds(key, kKeys)) {
      FA_UNROLL for (int m = 0; m < kFragments; ++m) {
        QueryRow own[2];
        queries.own_rows(own, opaque(first_row) + 16 * m);
        query_mask(band, own).hide(scores[m], key);
      }
    }
    OperandOf<T, kKeys> weights[kFragments];
    FA_UNROLL for (int m = 0; m < kFragments; ++m) {
      if constexpr (C::kModifies) {
        softmax[m].update(scores[m], Unscaled{}).apply(out[m]);
        modifier[m].drop(p, scores[m], key);
      } else {
        softmax[m].update(scores[m], p.scale * kLog2e).apply(out[m]);
      }
      weights[m] = to_operand<T>(scores[m]);
    }
    multiply_add<T, kKeys>(out, registers(weights), columns(shared.v));
  }

  FA_UNROLL for (int m = 0; m < kFragments; ++m) {
    QueryRow own[2];
    queries.own_rows(own, first_row + 16 * m);
    write_output<T>(params, s, part, own, out[m], softmax[m], p.modifiers.dropout_gain);
  }
}

template <class V, int Rows>
struct ShortForward {
  static void add() { instantiate(forward<Forward<V, false, Rows>>); }
};

template <class V>
struct ForwardKernels {
  static void add() {
    add_short_kernels<ShortForward, V>();
    using Large = Forward<V, false>;
    using Small = Forward<V, true>;
    instantiate(forward<Large>);
    if constexpr (sizeof(typename Large::Storage) > kSmallSharedBytes) {
      instantiate(forward<Small>);
    }
  }
};

static const bool kAdded = add_variants<ForwardKernels>();

}  // namespace fa::portable
