// dK and dV for head sizes up to 128, and in the fused form dQ too. Each consumer owns 64 keys. It
// computes the scores transposed, so that P and dS feed the next products straight from registers.
// For each tile of queries it
//   1. waits for Q and dO, and issues S = K Q^T and dP = V dO^T - delta;
//   2. computes P while dP runs, and issues dV += P dO;
//   3. computes dS, and if fused writes it to shared memory for both consumers;
//   4. if fused issues its half of the previous tile's dQ, and issues dK += dS Q;
//   5. releases dO, adds dQ to its sum, and releases Q.
// The fused form also serves a block mask, whose bitmap it loads during step 1.
#pragma once

#include "hopper/backward/fused_dq.cuh"
#include "hopper/backward/keys.cuh"
#include "hopper/backward/score_gradient.cuh"
#include "hopper/tiles.h"

namespace fa::hopper {

// ALiBi and dropout for one step's transposed scores.
template <int Queries>
class KeyModifier {
 public:
  // For a warpgroup's keys from `first_key`. This runs while the products do.
  FA_DEVICE void prepare(const Pass& p, const Job& job, QueryRow place, int first_key) {
    const int key = first_key + warpgroup_row(0), head = job.head + place.head;
    if (p.modifiers.alibi_slopes) {
      slope_ = __fdividef(alibi_slope(p, job.sequence.index, head), p.scale);
      diagonal_ = key - Band(p, job.sequence).diagonal(0);
    }
    if (p.modifiers.rng_state) dropout_.draw(p, job.sequence.index, head, place.position, key);
  }

  FA_DEVICE void add_alibi(const Pass& p, Accumulator<Queries>& scores, int first) const {
    if (!p.modifiers.alibi_slopes) return;
    subtract_distances(scores, first, {diagonal_, diagonal_ + 8}, {slope_, slope_});
  }

  // From dP - delta to the same with dP after dropout.
  FA_DEVICE void drop_gradients(const Pass& p, Accumulator<Queries>& grads,
                                const float* minus_delta) const {
    if (!p.modifiers.rng_state) return;
    const ColumnStats rest(minus_delta);
    grads.each([&](float& x, int r, int c) {
      x = dropout_.keeps(r, c) ? (x - rest(r, c)) * p.modifiers.dropout_gain + rest(r, c)
                               : rest(r, c);
    });
  }

  FA_DEVICE void drop_weights(const Pass& p, Accumulator<Queries>& weights) const {
    if (!p.modifiers.rng_state) return;
    weights.each([&](float& x, int r, int c) { x = dropout_.keeps(r, c) ? x : 0; });
  }

 private:
  float slope_;
  int diagonal_;
  TransposedDropout dropout_;
};

template <class C>
class KeysConsumer {
  using T = typename C::Element;
  static constexpr int kQueries = C::kQueries;
  static constexpr bool kMasked = kHas<C, kBlockMask>;
  using Walk = std::conditional_t<kMasked, AnnouncedWalk, QueryWalk<kQueries>>;
  using Weights = OperandOf<T, kQueries>;

 public:
  FA_DEVICE KeysConsumer(const BackwardParams& params, typename C::Storage& shared, int index)
      : params_(params),
        tiles_(shared.tiles),
        index_(index),
        k_(tiles_.k_pipeline),
        v_(tiles_.v_pipeline),
        q_(tiles_.q_pipeline),
        dout_(tiles_.dout_pipeline),
        dq_(shared, tiles_.ds_pipeline, index) {}

  FA_DEVICE void run() {
    Producer reduced(tiles_.reduced_pipeline);
    follow_jobs(tiles_.queue, [&](const Job& job) {
      dk_.fill(0);
      dv_.fill(0);
      if (Walk walk(params_, job); !walk.done()) accumulate(job, walk);
      const int first = job.first + 64 * index_ + threadIdx.x / 32 % 4 * 16;
      write_key_rows<T, KeyGradient::kDk>(params_, job.sequence, job.head, first, 0, dk_);
      write_key_rows<T, KeyGradient::kDv>(params_, job.sequence, job.head, first, 0, dv_);
      if (C::kFused && params_.scratch.sweep.next_slice) {
        wait_for_reductions();
        reduced.wait();
        reduced.commit();
      }
    });
    if constexpr (C::kFused) dq_.drain();
  }

 private:
  FA_DEVICE QueryRow place(const Job& job, const Walk& walk, int stage) const {
    if constexpr (kMasked) {
      return {tiles_.steps[stage].first, tiles_.steps[stage].head - job.head};
    } else {
      return walk.place();
    }
  }

  FA_DEVICE void accumulate(const Job& job, Walk& walk) {
    mask_ = key_mask(params_.pass, job, job.first + 64 * index_);
    k_.wait();
    v_.wait();
    if constexpr (C::kFused) {
      dq_.begin_job(params_, job);
      step<false>(job, walk);
      while (!walk.done()) step<true>(job, walk);
      Accumulator<64> dq;
      dq_.start(dq, tiles_.k[k_.stage()]);
      finish<0>(dq);
      dq_.add(params_.scratch.dq, dq, previous_);
    } else {
      while (!walk.done()) step<false>(job, walk);
    }
    k_.release();
  }

  template <bool WithPreviousDq>
  FA_DEVICE void step(const Job& job, Walk& walk) {
    const int stage = q_.wait();
    Weights ds = start_dv(job, walk, stage);
    if constexpr (C::kFused) dq_.share(ds);
    if constexpr (WithPreviousDq) {
      Accumulator<64> dq;
      dq_.start(dq, tiles_.k[k_.stage()]);
      start_adding<T, kQueries>(dk_, ds, columns(tiles_.q[stage]));
      finish<1>(dv_, dq);
      dout_.release();
      dq_.add(params_.scratch.dq, dq, previous_);
      finish<0>(dk_);
    } else {
      start_adding<T, kQueries>(dk_, ds, columns(tiles_.q[stage]));
      finish<0>(dv_, dk_);
      dout_.release();
    }
    previous_ = place(job, walk, stage);
    q_.release();
    walk.advance();
  }

  // Computes P and dS, starts dV += P dO, and returns dS.
  FA_DEVICE Weights start_dv(const Job& job, const Walk& walk, int stage) {
    const Pass& p = params_.pass;
    const int first = place(job, walk, stage).position, own = 64 * index_ + walk.unforeseen_zero();
    const int bitmap = kMasked ? tiles_.steps[stage].bitmap : kWholeBlock;
    dout_.wait();
    Accumulator<kQueries> scores, grads;
    load_into_rows(grads, tiles_.minus_delta[stage]);
    const ColumnStats lse(tiles_.lse[stage]);
    start_product<T, C::kHeadDim>(scores, rows(tiles_.k[k_.stage()], own), rows(tiles_.q[stage]));
    start_adding<T, C::kValueDim>(grads, rows(tiles_.v[0], own), rows(tiles_.dout[stage]));
    KeyModifier<kQueries> modifier;
    if constexpr (kHas<C, kAlibi | kDropout>)
      modifier.prepare(p, job, place(job, walk, stage), job.first + 64 * index_);
    BlockBits<kQueries> bits{};  // left undefined, they would be kept through all steps
    if constexpr (kMasked) {
      bits.load(params_.masks.blocks, bitmap, first, [&] {
        const int key = job.first + 64 * index_ + warpgroup_row(0);
        return RowPair{key, key + 8};
      });
    }
    if constexpr (!kHas<C, kSoftcap>) {
      finish<1>(scores);
      if constexpr (kMasked) bits.hide(scores);
      if constexpr (kHas<C, kAlibi | kDropout>) modifier.add_alibi(p, scores, first);
      to_weights(p, scores, mask_, first, lse);
    }
    const auto start = [&] {
      start_adding<T, kQueries>(dv_, to_operand<T>(scores), columns(tiles_.dout[stage]));
    };
    if constexpr (C::kEarlyDv) start();
    finish<C::kEarlyDv ? 1 : 0>(scores, grads);
    if (walk.last()) v_.release();
    if constexpr (kHas<C, kAlibi | kDropout>)
      modifier.drop_gradients(p, grads, tiles_.minus_delta[stage]);
    to_score_gradients<kHas<C, kSoftcap>>(p, scores, grads, mask_, first, lse);
    if constexpr (kHas<C, kAlibi | kDropout>) modifier.drop_weights(p, scores);
    Weights ds = to_operand<T>(grads);
    if constexpr (!C::kEarlyDv) {
      fence_registers(ds);
      start();
    }
    return ds;
  }

  const BackwardParams& params_;
  typename C::Tiles& tiles_;
  const int index_;
  Consumer<C::kKStages> k_;
  Consumer<1> v_;
  Consumer<C::kStages> q_, dout_;
  std::conditional_t<C::kFused, FusedDq<T, C::kHeadDim, kQueries>, Absent> dq_;

  RowMask mask_;
  QueryRow previous_;
  Accumulator<C::kHeadDim> dk_;
  Accumulator<C::kValueDim> dv_;
};

template <class V, bool Fused>
struct BackwardKeys : BackwardFrame<V, kHas<V, kBlockMask> ? Role::kMaskedFused
                                       : Fused             ? Role::kFusedBackward
                                                           : Role::kBackwardKeys> {
  static constexpr KeysTile kTile = keys_tile(V::kHeadDim, kHas<V, kModifiers>, Fused);
  static constexpr int kQueries = kTile.queries, kKeys = 128;
  static constexpr int kOwned = kKeys, kStreamed = kQueries;  // for a walk
  static constexpr bool kOwnsKeys = true;
  static constexpr int kStages = kTile.stages, kKStages = kTile.k_stages;
  static constexpr bool kFused = Fused, kEarlyDv = kTile.early_dv;
  using Tiles = KeyTiles<V, kQueries, kKeys, kStages, kKStages>;

  struct NoDq {
    struct Storage {};
  };
  struct Storage : std::conditional_t<Fused, FusedDq<typename V::Element, V::kHeadDim, kQueries>,
                                      NoDq>::Storage {
    Tiles tiles;

    FA_DEVICE void initialise() { tiles.initialise(Tiles::kConsumerWarps, Fused); }
  };

  static FA_DEVICE void produce(const BackwardParams& params, const TensorMaps& maps,
                                Storage& shared, int own_warp) {
    produce_for_keys<BackwardKeys>(params, maps, shared.tiles, own_warp);
  }

  static FA_DEVICE void consume(const BackwardParams& params, Storage& shared, int index) {
    KeysConsumer<BackwardKeys>(params, shared, index).run();
  }
};

}  // namespace fa::hopper
