// The whole backward of short sequences in one kernel, with no scratch and no atomics.
//
// A block owns one tile of keys, and computes its dK and dV. If that is all of the sequence's keys,
// the same pass gives dQ. Otherwise the block also owns a share of the queries, and computes their
// scores again for dQ. So a sequence of any length is right, and a short one is read once. With a
// bias the keys must fit one tile, since a row's norm needs all of its weights.
#pragma once

#include "portable/general/scores.cuh"
#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "portable/tiles.h"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"

namespace fa::portable {

template <class V, int Rows>
struct BackwardShort : V {
  static constexpr int kQueries = Rows, kKeys = Rows, kThreads = 32 * short_tile(Rows).warps;
  static constexpr int kBlocks = 65536 / kThreads / short_backward_registers(V::kHeadDim);

  struct Weights {
    Tile<Rows, 2 * Rows> p, ds;
  };
  struct Storage {
    Tile<Rows, 2 * V::kHeadDim> q, dout, k, v;
    union {
      Tile<Rows, 2 * V::kHeadDim> out;  // until delta is known
      Weights weights;
    };
  };
};

template <class C>
class ShortSequence {
  using T = typename C::Element;
  static constexpr int kDim = C::kHeadDim, kRows = C::kKeys, kThreads = C::kThreads;

 public:
  FA_DEVICE ShortSequence(const BackwardParams& params, const Sequence& s, int kv_head)
      : params_(params),
        p_(params.pass),
        shared_(shared_storage<typename C::Storage>()),
        s_(s),
        kv_head_(kv_head),
        row_(16 * warp()) {}

  FA_DEVICE void key_gradients(int first_key, bool with_dq) {
    const Range seen = Band(p_, s_).queries_of(Range{first_key, first_key + kRows});
    const Range positions = with_dq ? Range{0, s_.q.length} : seen;
    Accumulator<kDim> dk[1] = {}, dv[1] = {};
    if (positions.size() > 0) load_keys(first_key);
    const int group = p_.group.value;
    for (int first = positions.begin * group; first < positions.end * group; first += kRows) {
      take_queries(first, with_dq);
      compute_weights(first_key);
      __syncthreads();
      multiply_add<T, kRows>(dv, columns(shared_.weights.p, row_), columns(shared_.dout));
      multiply_add<T, kRows>(dk, columns(shared_.weights.ds, row_), columns(shared_.q));
      if (with_dq) write_whole_dq();
      __syncthreads();
    }
    // Hidden, so that the addresses are not found ahead and kept in registers.
    const int first = opaque(first_key) + row_;
    write_rows<T>(params_.dk, s_.k, kv_head_, first, 0, p_.head_dim, dk[0], p_.scale);
    write_rows<T>(params_.dv, s_.k, kv_head_, first, 0, p_.value_dim, dv[0],
                  p_.modifiers.dropout_gain);
  }

  FA_DEVICE void query_gradients(int first) {
    const Range keys = Band(p_, s_).keys_of(queries(first).positions(0, kRows));
    const TileRange tiles = TileRange::covering<kRows>(keys, 2);
    Accumulator<kDim> dq[1] = {};
    if (tiles.count > 0) load_keys(tiles.begin);
    take_queries(first, true);
    for (int tile = 0; tile < tiles.count; ++tile) {
      if (tile > 0) {
        load_keys(tiles.begin + tile * kRows);
        wait_for_loads();
      }
      compute_weights(tiles.begin + tile * kRows);
      __syncwarp();
      multiply_add<T, kRows>(dq, rows(shared_.weights.ds, row_), columns(shared_.k));
      __syncthreads();
    }
    write_dq<T>(params_, s_.q, own_, dq[0]);
  }

 private:
  FA_DEVICE FoldedQueries queries(int first) const { return {p_.group, kv_head_, first}; }

  // The rows outside every sequence may hold anything, so they are not read.
  FA_DEVICE Span readable(Span span) const {
    return {span.batch, span.start, is_filler(s_.index, p_.batch) ? 0 : span.length};
  }

  FA_DEVICE void load_keys(int first) {
    load_rows<kThreads>(shared_.k, p_.k, readable(s_.k), kv_head_, first, p_.head_dim);
    load_rows<kThreads>(shared_.v, p_.v, readable(s_.k), kv_head_, first, p_.value_dim);
  }

  FA_DEVICE void wait_for_loads() const {
    cp_async_fence();
    cp_async_wait<0>();
    __syncthreads();
  }

  // Loads a tile of queries, and finds the LSE and delta of this thread's rows.
  FA_DEVICE void take_queries(int first, bool writes_delta) {
    const FoldedQueries tile = queries(first);
    const Span q = readable(s_.q);
    tile.load<kThreads>(shared_.q, p_.q, q, p_.head_dim);
    tile.load<kThreads>(shared_.dout, params_.dout, q, p_.value_dim);
    tile.load<kThreads>(shared_.out, p_.out, q, p_.value_dim);
    tile.own_rows(own_, row_);
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const int64_t index = lse_index(p_, q, own_[r].position, own_[r].head);
      const bool exists = own_[r].position < q.length;
      stats_.lse[r] = exists ? p_.lse[index] : infinity();
      stats_.delta[r] = exists && params_.dlse ? -params_.dlse[index] : 0;
    }
    if constexpr (kHas<C, kBias>) BiasRows(params_.masks.bias, s_, own_, 0).prefetch(kRows);
    wait_for_loads();
    stats_.encode();

    // Delta is the diagonal of dO O^T. One of a row's four lanes holds it.
    Accumulator<16> dots[1] = {};
    multiply_add<T, kDim>(dots, rows(shared_.dout, row_), rows(shared_.out, row_));
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const float dot = lane() / 4 % 2 ? dots[0](r, 2 * r + 1) : dots[0](r, 2 * r);
      stats_.delta[r] += __shfl_sync(kAllLanes, dot, lane() / 8, 4);
      if (writes_delta && params_.delta && lane() % 4 == 0 && own_[r].position < s_.q.length) {
        params_.delta[lse_index(p_, s_.q, own_[r].position, own_[r].head)] = stats_.delta[r];
      }
    }
    __syncthreads();
  }

  // Fills this warp's rows of P and dS, a few keys at a time to spare registers.
  FA_DEVICE void compute_weights(int first_key) {
    constexpr int kStep = kRows < 32 ? kRows : 32;
    const Modifiers& m = p_.modifiers;
    const bool modified = m.softcap > 0 || m.alibi_slopes || m.rng_state || p_.scale <= 0;
    const RowMask mask = query_mask(Band(p_, s_), own_);
    float sums[2] = {};
    FA_ROLLED for (int column = 0; column < kRows; column += kStep) {
      const int key = first_key + column;
      Accumulator<kStep> scores[1] = {}, grads[1] = {};
      multiply_add<T, kDim>(scores, rows(shared_.q, row_), rows(shared_.k, column));
      multiply_add<T, kDim>(grads, rows(shared_.dout, row_), rows(shared_.v, column));
      const auto hide = [&] { mask.hide(scores[0], key); };
      if constexpr (kHas<C, kBias>) {
        ScoreRows(p_, params_.masks, s_, own_)
            .differentiate<T, true, true>(scores[0], grads[0], stats_, key, kWholeBlock, true,
                                          sums);
      } else if (modified) {
        score_gradient<true>(p_, scores[0], grads[0], stats_, {p_, s_, own_}, key, true, hide);
      } else {
        score_gradient<false>(p_, scores[0], grads[0], stats_, {}, key, true, hide);
      }
      store_fragment<T>(shared_.weights.p, row_, column, scores[0]);
      store_fragment<T>(shared_.weights.ds, row_, column, grads[0]);
    }
    if (kHas<C, kBias> && params_.masks.bias.element != FA_BOOL &&
        __any_sync(kAllLanes, stats_.clamps())) {
      const RowFactors norms = publish_norms(params_, s_, own_, stats_, sums);
      scale_fragment<T>(shared_.weights.p, row_, kRows, norms);
      scale_fragment<T>(shared_.weights.ds, row_, kRows, norms);
    }
  }

  FA_DEVICE void write_whole_dq() {
    FA_ROLLED for (int column = 0; column < p_.head_dim; column += 32) {
      Accumulator<32> dq[1] = {};
      multiply_add<T, kRows>(dq, rows(shared_.weights.ds, row_), columns(shared_.k, column));
      write_dq<T>(params_, s_.q, own_, dq[0], column);
    }
  }

  const BackwardParams& params_;
  const Pass& p_;
  typename C::Storage& shared_;
  const Sequence& s_;
  const int kv_head_, row_;
  QueryRow own_[2];
  RowStats stats_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads, C::kBlocks) void backward_short(
    const __grid_constant__ BackwardParams params) {
  describe_kernel<C, kHas<C, kBias> ? Role::kShortMaskedBackward : Role::kShortBackward>();
  const Pass& p = params.pass;
  const Work work = find_work(params.schedule, p.keys, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence<kNoCache>(p, work.sequence);
  const int key_rows = max(ceil_div(s.k.length, C::kKeys), 1) * C::kKeys;
  if (work.first >= key_rows) return;

  ShortSequence<C> sequence(params, s, work.head);
  sequence.key_gradients(work.first, key_rows == C::kKeys);
  if (key_rows == C::kKeys) return;
  for (int first = work.first; first < s.q.length * p.group.value; first += key_rows) {
    sequence.query_gradients(first);
  }
}

template <class V, int Rows>
struct ShortBackward {
  static void add() { instantiate(backward_short<BackwardShort<V, Rows>>); }
};

}  // namespace fa::portable
