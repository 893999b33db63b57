// Decode: a few query rows against many keys, which memory bandwidth alone should limit.
//
// A block takes 16 folded query rows and one part of the keys. Each warp streams its own keys
// through its own buffers, so the main loop has no block-wide barrier.
#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "portable/tiles.h"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::portable {

template <class V>
struct Decode : V {
  static constexpr int kWarps = decode_tile(V::kHeadDim).warps, kThreads = 32 * kWarps;
  static constexpr int kStages = decode_tile(V::kHeadDim).stages;
  static constexpr int kQueries = 16, kKeys = 16 * kWarps;

  struct Stage {
    Tile<16, 2 * V::kHeadDim> k, v;
  };
  struct Result {
    float out[V::kHeadDim / 2][32], max[2][32], sum[2][32];
  };
  union PerWarp {
    Stage stages[kStages];
    Result result;
  };
  struct Storage {
    PerWarp warps[kWarps];
  };
};

struct Share {
  int sequence;
  Part part;
};

// Deals the parts out in proportion to the lengths, which only the device knows, so that one long
// sequence in a ragged batch does not run alone. A slot that is left over gets no part.
template <int FewestKeys>
FA_DEVICE Share find_share(const ForwardParams& params, int slot) {
  const Problem& p = params.problem;
  const int splits = params.partials.splits;
  const int first = p.queries.offsets ? -1 : 0, end = p.batch - first;
  if (params.decode_shares == 0) return {first + slot / splits, {slot % splits, splits}};

  const auto keys_of = [&](int index) {
    const Sequence s = find_sequence(p, index);
    return Band(p, s).keys_of(Range{0, s.q.length}).size();
  };
  float total = 0;
  for (int index = first + lane(); index < end; index += 32) total += keys_of(index);
  const float shares_per_key = __fdividef(params.decode_shares, fmaxf(sum_lanes<32>(total), 1));
  for (int base = first; base < end; base += 32) {
    int count = 0;
    if (base + lane() < end) {
      const int keys = keys_of(base + lane());
      count = clamp(min(int(keys * shares_per_key + 0.01f), keys / FewestKeys), 1, splits);
    }
    int through = count;
    FA_UNROLL for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, through, step);
      if (lane() >= step) through += before;
    }
    if (const int owner = __ffs(__ballot_sync(kAllLanes, slot < through)) - 1; owner >= 0) {
      return {base + owner,
              {slot - __shfl_sync(kAllLanes, through - count, owner),
               __shfl_sync(kAllLanes, count, owner)}};
    }
    slot -= __shfl_sync(kAllLanes, through, 31);
  }
  return {};
}

// Folds the results of all warps into warp 0's.
template <class C>
FA_DEVICE void join_warps(typename C::Storage& shared, Accumulator<C::kHeadDim>& out,
                          Softmax& softmax) {
  if (warp() > 0) {
    auto& own = shared.warps[warp()].result;
    FA_UNROLL for (int i = 0; i < C::kHeadDim / 2; ++i) own.out[i][lane()] = out.x[i];
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      own.max[r][lane()] = softmax.max[r];
      own.sum[r][lane()] = softmax.sum[r];
    }
  }
  __syncthreads();
  if (warp() > 0) return;
  FA_ROLLED for (int w = 1; w < C::kWarps; ++w) {
    const auto& other = shared.warps[w].result;
    float ours[2], theirs[2];
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(softmax.max[r], other.max[r][lane()]);
      ours[r] = fast_exp2(softmax.max[r] - top);
      theirs[r] = fast_exp2(other.max[r][lane()] - top);
      softmax.sum[r] = softmax.sum[r] * ours[r] + other.sum[r][lane()] * theirs[r];
      softmax.max[r] = top;
    }
    FA_UNROLL for (int i = 0; i < C::kHeadDim / 2; ++i) {
      out.x[i] = out.x[i] * ours[i / 2 % 2] + other.out[i][lane()] * theirs[i / 2 % 2];
    }
  }
}

template <class C>
FA_DEVICE void decode_rows(const ForwardParams& params, const Sequence& s, Part part,
                           const FoldedQueries& queries) {
  using T = typename C::Element;
  constexpr int kDim = C::kHeadDim, kStages = C::kStages;
  auto& shared = shared_storage<typename C::Storage>();
  auto& stages = shared.warps[warp()].stages;
  const Problem& p = params.problem;
  const Band band(p, s);
  const TileRange tiles = TileRange::covering<16>(band.keys_of(queries.positions(0, 16)))
                              .part<16>(part.index, part.count);
  const int begin = tiles.begin + 16 * warp(), end = tiles.begin + 16 * tiles.count;

  const auto fetch = [&](int stage, int key) {
    if (key < end) {
      load_keys<32>(stages[stage].k, p.cache, p.k, s.k, queries.kv_head, key, p.head_dim);
      load_keys<32>(stages[stage].v, p.cache, p.v, s.k, queries.kv_head, key, p.value_dim);
    }
    cp_async_fence();
  };
  // Q passes through the stage that is filled last.
  queries.load<32>(stages[kStages - 1].k, p.q, s.q, p.head_dim);
  cp_async_fence();
  FA_ROLLED for (int stage = 0; stage < kStages - 1; ++stage)
      fetch(stage, begin + stage * C::kKeys);

  QueryRow own[2];
  queries.own_rows(own, 0);
  const RowMask mask = query_mask(band, own);
  const ScoreModifier modifier(p, s, own);
  OperandOf<T, kDim> q;
  cp_async_wait<kStages - 1>();
  __syncwarp();
  load_operand(q, stages[kStages - 1].k, 0);

  Accumulator<kDim> out[1] = {};
  Softmax softmax;
  int stage = 0, free_stage = kStages - 1;
  for (int key = begin; key < end; key += C::kKeys) {
    __syncwarp();
    fetch(free_stage, key + (kStages - 1) * C::kKeys);
    cp_async_wait<kStages - 1>();
    __syncwarp();
    Accumulator<16> scores[1] = {};
    multiply_add<T, kDim>(scores, registers(&q), rows(stages[stage].k));
    modifier.apply(p, scores[0], key);
    mask.apply(scores[0], key);
    softmax.update(scores[0], 1).apply(out[0]);
    const OperandOf<T, 16> weights = to_operand<T>(scores[0]);
    multiply_add<T, 16>(out, registers(&weights), columns(stages[stage].v));
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  __syncwarp();
  join_warps<C>(shared, out[0], softmax);
  if (warp() == 0) write_output<T>(params, s, part, own, out[0], softmax, 1);
  __syncthreads();
}

// The grid is (slot, row tile, KV head), so that neighbours read neighbouring memory.
template <class C>
__global__ __launch_bounds__(C::kThreads) void decode(
    const __grid_constant__ ForwardParams params) {
  describe_kernel<C, Role::kPortableDecode>();
  const Problem& p = params.problem;
  const Divisor& units = params.schedule.heads;
  const int slot = units.divide(blockIdx.x), unit = blockIdx.x - slot * units.value;
  pdl_wait_and_launch();
  const Share share = find_share<2 * C::kKeys>(params, slot);
  if (share.part.count == 0) return;
  const Sequence s = find_sequence(p, share.sequence);
  // The host sized the grid from a hint, so a block takes further row tiles if there are any.
  const int step = units.value / p.kv_heads * 16;
  for (int first = unit / p.kv_heads * 16; first < s.q.length * p.group.value; first += step) {
    decode_rows<C>(params, s, share.part, {p.group, unit % p.kv_heads, first});
  }
}

// Modifying scores costs nothing beside the loads, so one kernel serves both variants.
template <class V>
struct DecodeKernels {
  static void add() {
    if constexpr (!V::kModified) instantiate(decode<Decode<V>>);
  }
};

static const bool kAdded = add_variants<DecodeKernels>();

}  // namespace fa::portable
