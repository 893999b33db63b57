// dK and dV for head sizes up to 128, and in the fused form dQ too. Each consumer owns 64 keys. It
// computes the scores transposed, so that P and dS feed the next products straight from registers.
// For each tile of queries it
//   1. waits for Q and dO, and issues S = K Q^T and dP = V dO^T - delta;
//   2. computes P while dP runs, and issues dV += P dO;
//   3. computes dS, and if fused writes it to shared memory for both consumers;
//   4. if fused issues its half of the previous tile's dQ, and issues dK += dS Q;
//   5. releases dO, adds dQ to its sum, and releases Q.
#pragma once

#include "hopper/backward_keys.cuh"
#include "hopper/fused_dq.cuh"
#include "hopper/score_gradient.cuh"
#include "hopper/tiles.h"

namespace fa::hopper {

template <class C>
class KeysConsumer {
  using T = typename C::Element;
  static constexpr int kQueries = C::kQueries;
  using Walk = QueryWalk<kQueries>;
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
    follow_jobs(tiles_.queue, [&](const Job& job) {
      dk_.fill(0);
      dv_.fill(0);
      if (Walk walk(params_, job); !walk.done()) accumulate(job, walk);
      const int first = job.first + 64 * index_ + threadIdx.x / 32 % 4 * 16;
      write_key_rows<T, KeyGradient::kDk>(params_, job.sequence, job.head, first, 0, dk_);
      write_key_rows<T, KeyGradient::kDv>(params_, job.sequence, job.head, first, 0, dv_);
    });
    if constexpr (C::kFused) dq_.drain();
  }

 private:
  FA_DEVICE void accumulate(const Job& job, Walk& walk) {
    mask_ = key_mask(params_.problem, job, job.first + 64 * index_);
    k_.wait();
    v_.wait();
    if constexpr (C::kFused) {
      dq_.begin_job(params_, job);
      step<false>(walk);
      while (!walk.done()) step<true>(walk);
      Accumulator<64> dq;
      dq_.start(dq, tiles_.k[k_.stage()]);
      finish<0>(dq);
      dq_.add(params_.scratch.dq, dq, previous_);
    } else {
      while (!walk.done()) step<false>(walk);
    }
    k_.release();
  }

  template <bool WithPreviousDq>
  FA_DEVICE void step(Walk& walk) {
    const int stage = q_.wait();
    Weights ds = start_dv(walk, stage);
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
    q_.release();
    previous_ = walk.place();
    walk.advance();
  }

  // Computes P and dS, starts dV += P dO, and returns dS.
  FA_DEVICE Weights start_dv(const Walk& walk, int stage) {
    const Problem& p = params_.problem;
    const int first = walk.place().position, own = 64 * index_ + walk.unforeseen_zero();
    dout_.wait();
    Accumulator<kQueries> scores, grads;
    load_into_rows(grads, tiles_.minus_delta[stage]);
    const ColumnStats lse(tiles_.lse[stage]);
    start_product<T, C::kHeadDim>(scores, rows(tiles_.k[k_.stage()], own), rows(tiles_.q[stage]));
    start_adding<T, C::kValueDim>(grads, rows(tiles_.v[0], own), rows(tiles_.dout[stage]));
    if constexpr (!C::kModified) {
      finish<1>(scores);
      to_weights(p, scores, mask_, first, lse);
    }
    const auto start = [&] {
      start_adding<T, kQueries>(dv_, to_operand<T>(scores), columns(tiles_.dout[stage]));
    };
    if constexpr (C::kEarlyDv) start();
    finish<C::kEarlyDv ? 1 : 0>(scores, grads);
    if (walk.last()) v_.release();
    to_score_gradients<C::kModified>(p, scores, grads, mask_, first, lse);
    Weights ds = to_operand<T>(grads);
    if constexpr (!C::kEarlyDv) {
      fence_registers(ds);
      start();
    }
    return ds;
  }

  struct NoDq {
    template <class... Anything>
    FA_DEVICE explicit NoDq(Anything&...) {}
  };

  const BackwardParams& params_;
  typename C::Tiles& tiles_;
  const int index_;
  Consumer<C::kKStages> k_;
  Consumer<1> v_;
  Consumer<C::kStages> q_, dout_;
  std::conditional_t<C::kFused, FusedDq<T, C::kHeadDim, kQueries>, NoDq> dq_;

  RowMask mask_;
  QueryRow previous_;
  Accumulator<C::kHeadDim> dk_;
  Accumulator<C::kValueDim> dv_;
};

template <class V, bool Fused>
struct BackwardKeys : V {
  static constexpr KeysTile kTile = keys_tile(V::kHeadDim, V::kModified, Fused);
  static constexpr int kQueries = kTile.queries, kKeys = 128, kThreads = 384;
  static constexpr int kStages = kTile.stages, kKStages = kTile.k_stages;
  static constexpr bool kFused = Fused, kEarlyDv = kTile.early_dv;
  using Tiles = KeyTiles<V, kQueries, kKeys, kStages, kKStages>;

  struct NoDq {
    struct Storage {};
  };
  struct Storage : std::conditional_t<Fused, FusedDq<typename V::Element, V::kHeadDim, kQueries>,
                                      NoDq>::Storage {
    Tiles tiles;

    FA_DEVICE void initialise() { tiles.initialise(Tiles::kConsumerWarps); }
  };

  static FA_DEVICE void compute(const BackwardParams& params, Storage& shared, int index) {
    KeysConsumer<BackwardKeys>(params, shared, index).run();
  }
};

}  // namespace fa::hopper
