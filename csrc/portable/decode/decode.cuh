// Decode: a few query rows against many keys, which memory bandwidth alone should limit.
//
// A block takes 16 folded query rows and one share of the keys. Each warp streams its own keys
// through its own buffers, so the main loop has no block-wide barrier. Modifying scores costs
// nothing beside the loads, so one kernel serves plain and modified ones. A second, general one
// also takes a bias or boolean mask, and rows that are aligned to only 4 bytes.
#pragma once

#include "portable/decode/hidden_keys.cuh"
#include "portable/decode/products.cuh"
#include "portable/decode/shares.cuh"
#include "portable/decode/stream.cuh"
#include "portable/join.cuh"
#include "portable/tiles.h"
#include "shared/append.cuh"
#include "shared/bias.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::portable {

template <class V, template <class, int> class ProductsOf, bool General = false>
struct Decode : V {
  using Products = ProductsOf<typename V::Element, V::kHeadDim>;
  static constexpr int kCacheBytes = sizeof(typename Products::Cached);
  static constexpr bool kFp8 = TypeOf<typename Products::Cached>::kFp8;
  static constexpr bool kGeneral = General;
  static constexpr Role kRole = General ? (kFp8 ? Role::kGeneralFp8Decode : Role::kGeneralDecode)
                                        : (kFp8 ? Role::kFp8Decode : Role::kDecode);
  // On an SM. A third gains nothing, and the registers that it would leave slow the loop.
  static constexpr int kBlocks = 2;
  static constexpr int kWarps = decode_tile(V::kHeadDim).warps, kThreads = 32 * kWarps;
  static constexpr int kStages = decode_tile(V::kHeadDim).stages * 2 / kCacheBytes;
  static constexpr int kQueries = 16, kKeys = 16 * kWarps;
  static constexpr int kSlice = ceil_div(V::kHeadDim, kThreads) * 32;  // columns that a warp writes

  using KeyTile = Tile<16, kCacheBytes * V::kHeadDim>;
  struct Stage {
    KeyTile k, v;

    FA_DEVICE auto& as_queries() { return *reinterpret_cast<Tile<16, 2 * V::kHeadDim>*>(this); }
  };
  union PerWarp {
    Stage stages[kStages];
    WarpVectors<V::kHeadDim> result;
  };
  union Storage {
    PerWarp warps[kWarps];
    int lengths[kMostBuckets];
  };
};

// Writes a sequence's new rows of one head to the cache. Several blocks may write the same values.
template <class C>
FA_DEVICE void append_rows(const DecodeParams& params, int sequence, int kv_head) {
  const Pass& p = params.pass;
  const Span span{sequence, 0, p.cache.appended.rows};
  const int vectors = new_vectors<typename C::Element>(p);
  FA_ROLLED for (int i = threadIdx.x; i < span.length * vectors; i += C::kThreads) {
    append_vector<typename C::Element>(p, params.new_rows, sequence, span, i / vectors, kv_head,
                                       i % vectors);
  }
  __syncthreads();
}

// A warp loads Q with RoPE.
template <class C, class AnyTile>
FA_DEVICE void load_rotated_queries(AnyTile& tile, const DecodeParams& params, const Sequence& s,
                                    const FoldedQueries& queries) {
  constexpr int kVectors = C::kHeadDim / 8;
  const Pass& p = params.pass;
  const Rotary& rotary = params.new_rows.rotary;
  const int64_t start = rotary_start(p, rotary, s.index);
  FA_ROLLED for (int i = lane(); i < 16 * kVectors; i += 32) {
    const int row = i / kVectors, byte = i % kVectors * 16, own = byte % AnyTile::kPanelBytes;
    const auto [position, head] = queries[row];
    tile.template at<uint4>(0, byte - own, row, own) =
        position < s.q.length && byte < 2 * p.head_dim
            ? load_rotated<typename C::Element>(s.q.row(p.q, position, head), byte, rotary,
                                                rotary.dim, start + rotary.moves_queries * position)
            : uint4{};
  }
}

// The rows are found anew in every step, which spares registers.
template <class C>
FA_DEVICE void add_bias(Accumulator<16>& scores, const Bias& bias, const Sequence& s,
                        const FoldedQueries& queries, int key) {
  QueryRow own[2];
  queries.own_rows(own, opaque(0));
  BiasRows(bias, s, own, key).add<typename C::Element, false>(scores, 1);
  BiasRows(bias, s, own, key + C::kKeys).prefetch(16);
}

template <class C>
FA_DEVICE void decode_rows(const DecodeParams& params, const Reach& reach, const Segment& segment,
                           const FoldedQueries& queries, uint64_t policy) {
  using T = typename C::Element;
  constexpr int kDim = C::kHeadDim, kStages = C::kStages;
  auto& shared = shared_storage<typename C::Storage>();
  auto& stages = shared.warps[warp()].stages;
  const Pass& p = params.pass;
  const Part part = segment.part;
  const Sequence& s = reach.s;
  const Range keys = reach.keys;
  const int first = keys.begin + segment.tiles.begin * C::kKeys, begin = first + 16 * warp();
  const int end = min(keys.begin + segment.tiles.end * C::kKeys, keys.end);

  KeyStream<C> stream(params, s.k, queries.kv_head, begin, end, policy);
  // A block appends if it reads new rows: after its first loads, unless those include them.
  const int first_new = s.k.length - p.cache.appended.rows;
  const bool may_append = !C::kFp8 && params.appends;
  const bool appends = may_append && (end > first_new || part.index + 1 == part.count);
  const bool appends_first = first + (kStages - 1) * C::kKeys > first_new;
  const bool rotates = may_append && params.new_rows.rotary.cos;
  if (appends && appends_first) [[unlikely]]
    append_rows<C>(params, s.index, queries.kv_head);
  // Q passes through the stage that is filled last.
  if (!rotates) queries.load<32>(stages[kStages - 1].as_queries(), p.q, s.q, p.head_dim);
  cp_async_fence();
  FA_ROLLED for (int stage = 0; stage < kStages - 1; ++stage) {
    stream.fetch(stages[stage].k, stages[stage].v);
  }
  if (rotates) [[unlikely]]
    load_rotated_queries<C>(stages[kStages - 1].as_queries(), params, s, queries);
  if (appends && !appends_first) [[unlikely]]
    append_rows<C>(params, s.index, queries.kv_head);

  QueryRow own[2];
  queries.own_rows(own, 0);
  const RowMask mask = query_mask(Band(p, s), own);
  const ScoreModifier modifier(p, s, own);
  cp_async_wait<kStages - 1>();
  __syncwarp();
  const typename C::Products products(params, s.index, queries.kv_head,
                                      stages[kStages - 1].as_queries());

  Accumulator<kDim> out[1] = {};
  Softmax softmax;
  int stage = 0, free_stage = kStages - 1;
  const Bias& bias = params.masks.bias;
  const bool biased = C::kGeneral && bias.data;
  HiddenSteps<T, C::kKeys, kStages - 1> hidden;
  for (int key = begin; key < end; key += C::kKeys, hidden.advance()) {
    if (biased && unsigned(key - begin) % (32 * C::kKeys) == 0)
      hidden.look_ahead(bias, s, queries, key, end);
    __syncwarp();
    stream.fetch(stages[free_stage].k, stages[free_stage].v, hidden.loaded_next());
    cp_async_wait<kStages - 1>();
    __syncwarp();
    if (!hidden.current()) {
      Accumulator<16> scores[1] = {};
      products.add_scores(scores, stages[stage].k);
      modifier.apply(p, scores[0], key);
      if (biased) add_bias<C>(scores[0], bias, s, queries, key);
      mask.apply(scores[0], key);
      softmax.update(scores[0], Unscaled{}).apply(out[0]);
      products.add_values(out, scores[0], stages[stage].v);
    }
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }

  // A mask may be what hides the keys of a page that does not exist.
  const int pageless = biased ? kMaxLength : stream.first_without_page();
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    if (pageless < mask.visible[r].end) softmax.sum[r] = not_a_number();
  }
  __syncwarp();
  Accumulator<C::kSlice> slice = join_columns<C::kSlice>(shared.warps, out[0], softmax);
  if (const int column = warp() * C::kSlice; column < kDim) {
    const float gain = products.finish(params, s.index, queries.kv_head, slice);
    Epilogue(params, s, part, own, softmax, gain).write<T>(params, s, part, own, slice, column);
  }
  __syncthreads();
}

// The whole grid writes the zeros of the rows that lie outside every packed sequence.
FA_DEVICE void write_filler_rows(const DecodeParams& params, int filler) {
  const Pass& p = params.pass;
  const Span q = room(p.queries, filler, p.batch);
  const int64_t vectors = p.value_dim / 8, count = vectors * p.heads * q.length;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count;
       i += int64_t(gridDim.x) * blockDim.x) {
    const int position = i / vectors / p.heads, head = i / vectors % p.heads;
    reinterpret_cast<uint4*>(q.row(p.out, position, head))[i % vectors] = {};
    if (p.lse && i % vectors == 0) p.lse[lse_index(p, q, position, head)] = params.blind_lse;
  }
}

// The grid is (share, row tile, KV head), so that neighbours read neighbouring memory.
template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kBlocks) void decode(const __grid_constant__ DecodeParams params) {
  describe_kernel<C, C::kRole>();
  const Pass& p = params.pass;
  const Divisor& units = params.schedule.heads;
  const int index = units.divide(blockIdx.x), unit = blockIdx.x - index * units.value;
  pdl_wait_and_launch();
  Share<C::kKeys> share(params, index, shared_storage<typename C::Storage>().lengths);
  // The share's Split is that of the split sequence that starts in it, if one does.
  const auto record = [&](const Split& split) {
    if (params.shares.count && unit == 0 && threadIdx.x == 0)
      split_of(params.partials, index) = split;
  };
  record({1});
  while (!share.done()) {
    const Reach reach = find_reach(p, share.sequence());
    const Sequence& s = reach.s;
    const Segment segment = share.take(reach);
    const Part& part = segment.part;
    if (part.count == 0) continue;
    if (part.index == 0 && part.count > 1) record({part.count, part.first_row, 0, s.index});
    // The host sized the grid from a hint, so a block takes further row tiles if there are any.
    const int tile = params.kv_heads.divide(unit), kv_head = unit - tile * p.kv_heads;
    const int step = params.kv_heads.divide(units.value) * 16;
    for (int first = tile * 16; first < s.q.length * p.group.value; first += step) {
      decode_rows<C>(params, reach, segment, {p.group, kv_head, first}, share.policy());
    }
  }
  if (!p.queries.offsets) return;
  FA_ROLLED for (int end = 0; end < 2; ++end) write_filler_rows(params, end ? p.batch : -1);
}

}  // namespace fa::portable
