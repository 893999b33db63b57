// The portable and Turing forward. A block keeps a tile of Q and streams K and V through one buffer
// each: V loads during the first product and the next K during the second.
#pragma once

#include "portable/cache_rows.cuh"
#include "portable/forward/scores.cuh"
#include "portable/forward/steps.cuh"
#include "portable/pages.cuh"
#include "portable/tiles.h"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"
#include "shared/widened_keys.cuh"

namespace fa::portable {

// Short is the number of rows in a tile for short sequences, or 0.
template <class V, Room In, int Short = 0>
struct Forward : V {
  static constexpr bool kShort = Short > 0, kTuring = In == Room::kTuring;
  static constexpr ForwardTile kTile = kHas<V, kBlockMask> ? masked_forward_tile(V::kHeadDim, In)
                                       : !kShort
                                           ? forward_tile(V::kHeadDim, In, kHas<V, kModifiers>)
                                       : kTuring ? kTuringShortTile
                                                 : short_tile(Short);
  static constexpr int kQueries = kTile.queries, kKeys = kTile.keys, kThreads = 32 * kTile.warps;
  static constexpr int kFragments = kQueries / kTile.warps / 16, kTailKeys = kTile.tail;
  // Short sequences are bound by memory. So one kernel has all modifiers, many of its
  // blocks share an SM, and the first V does not wait for K.
  static constexpr Features kFeatures = V::kFeatures | (kShort ? kModifiers : 0);
  static constexpr bool kEarlyValues = kShort && !kTuring;
  static constexpr int kBlocks =
      kEarlyValues ? 65536 / kThreads / short_forward_registers(V::kHeadDim) : 0;
  // A full tile leaves no registers for the modifiers. One serves two rows.
  static constexpr bool kSharesModifiers = kHas<V, kModifiers> && !kTuring;

  static constexpr Role kRole = kHas<V, kFp8Cache> ? Role::kWideningForward
                                : kHas<V, kBias>
                                    ? (kShort ? Role::kShortMaskedForward : Role::kMaskedForward)
                                    : (kShort ? Role::kShortForward : Role::kForward);

  // Turing's tile for decode keeps Q in registers. It has few keys, so Q would be a third of its
  // loads from shared memory, and would take the room of one block in four.
  static constexpr bool kKeepsQueries = kShort && kTuring;

  using QueryTile = Tile<kQueries, 2 * V::kHeadDim>;
  using KeyTile = Tile<kKeys, 2 * V::kHeadDim>;
  struct Tiles {
    QueryTile q;
    KeyTile k, v;
  };
  struct OverlaidTiles {
    KeyTile k;
    union {
      QueryTile q;
      KeyTile v;
    };
  };
  struct TilesAndModifiers : Tiles {
    ScoreModifier modifiers[kQueries / 2];
  };
  struct TilesAndCopy : Tiles {
    CopiedKeys copied;  // here it takes no registers
  };
  using UsualStorage =
      std::conditional_t<kHas<V, kFp8Cache>, TilesAndCopy,
                         std::conditional_t<kSharesModifiers, TilesAndModifiers, Tiles>>;
  using Storage = std::conditional_t<kKeepsQueries, OverlaidTiles, UsualStorage>;
};

// A warp's rows of the output.
template <class C>
class OutputRows {
  using T = typename C::Element;
  static constexpr int kFragments = C::kFragments;

 public:
  FA_DEVICE OutputRows(const ForwardParams& params, const Sequence& s, const FoldedQueries& queries)
      : p_(params.pass),
        s_(s),
        queries_(queries),
        first_(warp() * kFragments * 16),
        inside_(Band(p_, s).keys_of_all(queries.positions(first_, first_ + kFragments * 16))),
        variant_(params, s, queries, first_) {
    if constexpr (C::kKeepsQueries) {
      __syncthreads();
      load_operand(q_, shared().q, first_);
    }
  }

  // Attends to so many keys. await_k() returns once K has arrived, and await_v() likewise.
  template <int Keys, class AwaitK, class AwaitV>
  FA_DEVICE void attend(int key, int bitmap, AwaitK await_k, AwaitV await_v) {
    variant_.expect(key, bitmap);
    await_k();
    Accumulator<Keys> scores[kFragments] = {};
    float scale = variant_.multiply(p_, scores, own_queries(), rows(shared().k));

    await_v();
    scale = variant_.add(p_, scores, scale, key);
    if (!inside_.holds(key, Keys)) {
      FA_UNROLL for (int m = 0; m < kFragments; ++m) {
        QueryRow own[2];
        queries_.own_rows(own, opaque(first_) + 16 * m);
        query_mask(Band(p_, s_), own).hide(scores[m], key);
      }
    }
    float scales[kFragments];
    FA_UNROLL for (int m = 0; m < kFragments; ++m) {
      scales[m] = scale;
      if constexpr (!C::kShort) {
        softmax_[m].raise_lazily(scores[m], scales[m], [&](RowFactors by) { by.apply(out_[m]); });
      }
    }
    variant_.drops(p_) ? add_values<true>(scores, scales, key)
                       : add_values<false>(scores, scales, key);
  }

  FA_DEVICE void write(const ForwardParams& params, Part part) {
    const float gain = kHas<C, kFp8Cache>
                           ? descale_of(params.v_descale, p_, s_.index, queries_.kv_head)
                           : p_.modifiers.dropout_gain;
    FA_UNROLL for (int m = 0; m < kFragments; ++m) {
      QueryRow own[2];
      queries_.own_rows(own, first_ + 16 * m);
      write_output<T>(params, s_, part, own, out_[m], softmax_[m], gain);
    }
  }

 private:
  static FA_DEVICE auto& shared() { return shared_storage<typename C::Storage>(); }

  FA_DEVICE auto own_queries() const {
    if constexpr (C::kKeepsQueries) {
      return registers(&q_);
    } else {
      return rows(shared().q, first_);
    }
  }

  // With no branch between them, the exponentials and dropout run inside the product.
  template <bool Drops, int Keys>
  FA_DEVICE void add_values(Accumulator<Keys> (&scores)[kFragments],
                            const float (&scales)[kFragments], int key) {
    if (Drops) key = opaque(key);  // or the exponentials that both forms share move ahead of them
    OperandOf<T, Keys> weights[kFragments];
    FA_UNROLL for (int m = 0; m < kFragments; ++m) {
      if constexpr (C::kShort) {
        softmax_[m].update(scores[m], Unscaled{}).apply(out_[m]);
      } else {
        softmax_[m].exponentiate(scores[m], scales[m]);
      }
      if constexpr (Drops) variant_.drop(p_, scores[m], m, key);
      weights[m] = to_operand<T>(scores[m]);
    }
    multiply_add<T, Keys>(out_, registers(weights), columns(shared().v));
  }

  const Pass& p_;
  const Sequence& s_;
  const FoldedQueries& queries_;
  const int first_;
  const Range inside_;  // the keys that all rows see
  ScoresOf<C> variant_;
  OperandOf<T, C::kHeadDim> q_;  // if it keeps them
  Accumulator<C::kHeadDim> out_[kFragments] = {};
  Softmax softmax_[kFragments];
};

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void forward(
    const __grid_constant__ ForwardParams params) {
  describe_kernel<C, C::kRole>();
  constexpr int kKeys = C::kKeys;
  auto& shared = shared_storage<typename C::Storage>();
  const Pass& p = params.pass;

  const Work work = find_block_work(params, blockIdx.x);
  if (!work.exists) return;
  Sequence s = find_sequence(p, work.sequence);
  const Divisor& folded = kHas<C, kBlockMask> ? params.masks.folded_heads : p.group;
  if (work.first >= s.q.length * folded.value) return;
  const FoldedQueries queries{folded, work.head, work.first};
  const int kv_head = kHas<C, kBlockMask> ? p.group.divide(work.head * folded.value) : work.head;
  const Range keys = Band(p, s).keys_of(queries.positions(0, C::kQueries));
  KeySteps<C> steps(params, s, queries, keys, work.part);
  const int first_key = steps.key(), end = steps.end;

  KeyLoader<C::kThreads, typename C::KeyTile, kHas<C, kBias>> loader(p.cache, s.k, kv_head,
                                                                     keys.begin);
  InFlight<C::kThreads, typename C::KeyTile> next;
  // Only a kernel for an FP8 cache has it. nvcc 12.0 checks a lambda's discarded branches too.
  CopiedKeys& copied = shared_storage<typename C::TilesAndCopy>().copied;
  if constexpr (kHas<C, kFp8Cache>) {
    if (params.widened.keys_per_query) {
      if (threadIdx.x == 0) copied = {params, s};
      __syncthreads();
    }
  }
  const auto is_copied = [&](int key) {
    return params.widened.keys_per_query && copied.keys.holds(key, kKeys);
  };
  const auto fetch = [&](auto& tile, const Tensor& from, const Tensor& copy, int key, int width) {
    if constexpr (!kHas<C, kFp8Cache>) {
      loader.load(next.to(tile), from, key, width);
    } else if (is_copied(key)) {
      load_rows<C::kThreads>(tile, copy, Span{copied.rows}, kv_head, key - copied.keys.begin,
                             width);
    } else {
      loader.load(fp8_into(tile), from, key, width);
    }
    cp_async_fence();
  };
  const auto fetch_k = [&](int key) { fetch(shared.k, p.k, params.widened.k, key, p.head_dim); };
  const auto fetch_v = [&](int key) { fetch(shared.v, p.v, params.widened.v, key, p.value_dim); };
  // The barrier publishes one buffer, and shows that every warp is done with the other.
  const auto await = [&](auto& tile) {
    next.land(tile);
    cp_async_wait<0>();
    if constexpr (kHas<C, kFp8Cache>) {
      if (!is_copied(steps.key())) widen_tile<typename C::Element, C::kThreads>(tile);
    }
    __syncthreads();
  };
  if (first_key < end) {
    loader.look_up(first_key);
    // Turing waits for Q at once, so K goes ahead of it.
    if (C::kTuring) fetch_k(first_key);
    queries.load<C::kThreads>(shared.q, p.q, s.q, p.head_dim);
    if (!C::kTuring) fetch_k(first_key);
    if (C::kEarlyValues) fetch_v(first_key);
    check_pages<C::kThreads>(params, s, {max(first_key, keys.begin), min(end, keys.end)});
  }
  const auto await_k = [&] {
    await(shared.k);
    if (!C::kEarlyValues || steps.key() != first_key) fetch_v(steps.key());
    loader.look_up(steps.next_key());
  };
  const auto await_v = [&] {
    await(shared.v);
    if (steps.next_key() >= end) return;
    fetch_k(steps.next_key());
    // At this size Q K^T is too short to cover a load from DRAM.
    if (C::kHeadDim <= 64 && p.cache.page_table) loader.prefetch(p.v, steps.next_key());
  };

  OutputRows<C> out(params, s, queries);
  for (; steps.key() + C::kTailKeys < end; steps.advance()) {
    out.template attend<kKeys>(steps.key(), steps.bitmap(), await_k, await_v);
  }
  if constexpr (C::kTailKeys > 0) {
    if (steps.key() < end) {
      out.template attend<C::kTailKeys>(steps.key(), kWholeBlock, await_k,
                                        [&] { await(shared.v); });
    }
  }
  out.write(params, work.part);
}

template <class V, int Rows>
struct ShortForward {
  static void add() { instantiate(forward<Forward<V, Room::kSmall, Rows>>); }
};

}  // namespace fa::portable
