// dQ in a kernel of its own. A block owns its query rows, as in the forward, so the result is
// deterministic and needs no fp32 buffer; the price is computing the scores a second time.
#pragma once

#include "hopper/backward/frame.cuh"
#include "hopper/backward/score_gradient.cuh"
#include "hopper/frame/wgmma.cuh"
#include "hopper/tiles.h"
#include "shared/gradient.cuh"

namespace fa::hopper {

template <class V>
struct QueriesTiling : BackwardFrame<V, Role::kBackwardQueries> {
  using T = typename V::Element;
  static constexpr QueriesTile kTile = queries_tile(V::kHeadDim, kHas<V, kModifiers>);
  static constexpr int kQueries = 128, kKeys = kTile.keys;
  static constexpr int kKStages = kTile.k_stages, kVStages = kTile.v_stages,
                       kQStages = kTile.q_stages;

  struct Storage {
    TileOf<T, 64, V::kHeadDim> q[2][kQStages];
    TileOf<T, 64, V::kValueDim> dout[2][1];
    TileOf<T, kKeys, V::kHeadDim> k[kKStages];
    TileOf<T, kKeys, V::kValueDim> v[kVStages];
    Pipeline<kQStages> q_pipeline[2];
    Pipeline<1> dout_pipeline[2];
    Pipeline<kKStages> k_pipeline;
    Pipeline<kVStages> v_pipeline;
    JobQueue queue;

    FA_DEVICE void initialise() {
      constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
      FA_UNROLL for (auto& pipeline : q_pipeline) pipeline.initialise(kWarpgroupWarps);
      FA_UNROLL for (auto& pipeline : dout_pipeline) pipeline.initialise(kWarpgroupWarps);
      k_pipeline.initialise(kConsumerWarps);
      v_pipeline.initialise(kConsumerWarps);
      queue.pipeline.initialise(kConsumerWarps + kFollowerWarps);
    }
  };
};

template <class C>
FA_DEVICE void produce_for_queries(const BackwardParams& params, const TensorMaps& maps,
                                   typename C::Storage& shared, int own_warp) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  const auto stream = [&](const Job& job, auto& ring, auto& tiles, Mapped from) {
    FA_ROLLED for (int tile = 0; tile < job.tiles.count; ++tile) {
      load<T>(ring, tiles, from, job.sequence.k, p.group.divide(job.head),
              job.tiles.begin + tile * C::kKeys);
    }
  };
  if (own_warp == 0) {
    Producer ring(shared.k_pipeline);
    lead_jobs<true, true>(
        shared.queue, params.schedule, [&] { return params.schedule.count; },
        [&](int index) {
          return plan_query_job<C::kKeys, 0, kNoCache>(
              p, params.schedule, params.fold,
              find_work(params.schedule, p.queries, p.batch, index),
              kHas<C, kAlibi | kDropout> ? 2 : 1);
        },
        [&](const Job& job) { stream(job, ring, shared.k, {maps.k, p.k}); });
  } else if (own_warp == 1) {
    Producer ring(shared.v_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) { stream(job, ring, shared.v, {maps.v, p.v}); });
  } else if (own_warp == 2) {
    follow_jobs(shared.queue,
                query_loader<T>(p, params.fold, {maps.q, p.q}, shared.q, shared.q_pipeline));
  } else {
    follow_jobs(shared.queue, query_loader<T>(p, params.fold, {maps.out, params.dout}, shared.dout,
                                              shared.dout_pipeline));
  }
}

template <class C>
FA_DEVICE void consume_for_queries(const BackwardParams& params, typename C::Storage& shared,
                                   int index) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  Consumer q(shared.q_pipeline[index]);
  Consumer dout(shared.dout_pipeline[index]);
  Consumer k(shared.k_pipeline);
  Consumer v(shared.v_pipeline);
  follow_jobs(shared.queue, [&](const Job& job) {
    const QueryTile tile{job, p, params.fold};
    const Band band(p, job.sequence);
    QueryRow own[2];
    tile.own_rows(own, index);
    const RowMask mask = query_mask(band, own);
    ScoreModifier modifier;
    if constexpr (kHas<C, kAlibi | kDropout>)
      modifier = {p, job.sequence, own, __fdividef(1, p.scale)};
    tile.own_rows<true>(own, index);
    const RowStats stats(params, job.sequence, own);

    Accumulator<C::kHeadDim> dq = {};
    int key = uniform(job.tiles.begin), left = uniform(job.tiles.count);
    if (left > 0) {
      q.wait();
      dout.wait();
    }
    for (; left > 0; --left, key += C::kKeys) {
      Accumulator<C::kKeys> scores, grads;
      start_product<T, C::kHeadDim>(scores, rows(shared.q[index][q.stage()]),
                                    rows(shared.k[k.wait()]));
      start_product<T, C::kValueDim>(grads, rows(shared.dout[index][0]), rows(shared.v[v.wait()]));
      if constexpr (!kHas<C, kSoftcap>) {
        finish<1>(scores);
        if constexpr (kHas<C, kAlibi | kDropout>) modifier.add_alibi(p, scores, key);
        to_weights(p, scores, mask, key, stats);
      }
      finish<0>(scores, grads);
      v.release();
      if (left == 1) {
        q.release();
        dout.release();
      }
      if constexpr (kHas<C, kAlibi | kDropout>) modifier.drop(p, grads, key);
      const float gain = kHas<C, kAlibi | kDropout> ? p.modifiers.dropout_gain : 1;
      grads.each([&](float& x, int r, int) { x = x * gain - stats.delta[r]; });
      to_score_gradients<kHas<C, kSoftcap>>(p, scores, grads, mask, key, stats);
      auto ds = to_operand<T>(grads);
      start_adding<T, C::kKeys>(dq, ds, columns(shared.k[k.stage()]));
      finish<0>(dq);
      k.release();
    }
    tile.own_rows<true>(own, index);
    write_dq<T>(params, job.sequence.q, own, dq);
  });
}

template <class V>
struct BackwardQueries : QueriesTiling<V> {
  using Storage = typename QueriesTiling<V>::Storage;

  static FA_DEVICE void produce(const BackwardParams& params, const TensorMaps& maps,
                                Storage& shared, int own_warp) {
    produce_for_queries<BackwardQueries>(params, maps, shared, own_warp);
  }

  static FA_DEVICE void consume(const BackwardParams& params, Storage& shared, int index) {
    consume_for_queries<BackwardQueries>(params, shared, index);
  }
};

}  // namespace fa::hopper
