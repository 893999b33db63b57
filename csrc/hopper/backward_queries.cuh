// dQ in a kernel of its own. A block owns its query rows, as in the forward, so the result is
// deterministic and needs no fp32 buffer; the price is computing the scores a second time.
#pragma once

#include "hopper/jobs.cuh"
#include "hopper/score_gradient.cuh"
#include "hopper/tiles.h"
#include "hopper/wgmma.cuh"
#include "shared/gradient.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class V>
struct BackwardQueries : V {
  using T = typename V::Element;
  static constexpr QueriesTile kTile = queries_tile(V::kHeadDim, V::kModified);
  static constexpr int kQueries = 128, kKeys = kTile.keys, kThreads = 384;
  static constexpr int kKStages = kTile.k_stages, kVStages = kTile.v_stages,
                       kQStages = kTile.q_stages;

  struct Storage {
    TileOf<T, 64, V::kHeadDim> q[2][kQStages];
    TileOf<T, 64, V::kValueDim> dout[2][1];
    TileOf<T, kKeys, V::kHeadDim> k[kKStages];
    TileOf<T, kKeys, V::kValueDim> v[kVStages];
    Gates<kQStages> q_gates[2];
    Gates<1> dout_gates[2];
    Gates<kKStages> k_gates;
    Gates<kVStages> v_gates;
    JobQueue queue;

    FA_DEVICE void initialise() {
      FA_UNROLL for (auto& gates : q_gates) gates.initialise(4);
      FA_UNROLL for (auto& gates : dout_gates) gates.initialise(4);
      k_gates.initialise(8);
      v_gates.initialise(8);
      queue.gates.initialise(8 + 3);
    }
  };
};

template <class C>
FA_DEVICE void load_for_queries(const BackwardParams& params, const TensorMaps& maps,
                                typename C::Storage& shared, int own_warp) {
  using T = typename C::Element;
  const Problem& p = params.problem;
  const auto stream = [&](const Job& job, auto& ring, auto& tiles, Mapped from) {
    FA_ROLLED for (int block = 0; block < job.blocks.count; ++block) {
      load<T>(ring, tiles, from, job.sequence.k, p.group.divide(job.head),
              job.blocks.begin + block * C::kKeys);
    }
  };
  if (own_warp == 0) {
    Writer ring(shared.k_gates);
    lead_jobs(
        shared.queue, params.schedule,
        [&](int index) {
          return plan_query_job<C::kQueries, C::kKeys>(p, params.schedule, index, 1, 1);
        },
        [&](const Job& job) { stream(job, ring, shared.k, {maps.k, p.k}); });
  } else if (own_warp == 1) {
    Writer ring(shared.v_gates);
    follow_jobs(shared.queue, [&](const Job& job) { stream(job, ring, shared.v, {maps.v, p.v}); });
  } else if (own_warp == 2) {
    follow_jobs(shared.queue,
                query_loader<T>(params.schedule, {maps.q, p.q}, shared.q, shared.q_gates));
  } else {
    follow_jobs(shared.queue, query_loader<T>(params.schedule, {maps.out, params.dout}, shared.dout,
                                              shared.dout_gates));
  }
}

template <class C>
FA_DEVICE void compute_queries(const BackwardParams& params, typename C::Storage& shared,
                               int index) {
  using T = typename C::Element;
  const Problem& p = params.problem;
  Reader q(shared.q_gates[index]);
  Reader dout(shared.dout_gates[index]);
  Reader k(shared.k_gates);
  Reader v(shared.v_gates);
  follow_jobs(shared.queue, [&](const Job& job) {
    const QueryTile tile{job, params.schedule.pack};
    const Band band(p, job.sequence);
    QueryRow own[2];
    tile.own_rows(own, index);
    const RowStats stats(params, job.sequence, own);
    const RowMask mask = query_mask(band, own);
    const auto lse = [&](int r, int) { return stats.lse[r]; };

    Accumulator<C::kHeadDim> dq = {};
    int key = uniform(job.blocks.begin), left = uniform(job.blocks.count);
    if (left > 0) {
      q.wait();
      dout.wait();
    }
    for (; left > 0; --left, key += C::kKeys) {
      Accumulator<C::kKeys> scores, grads;
      start_product<T, C::kHeadDim>(scores, rows(shared.q[index][q.stage()]),
                                    rows(shared.k[k.wait()]));
      start_product<T, C::kValueDim>(grads, rows(shared.dout[index][0]), rows(shared.v[v.wait()]));
      if constexpr (!C::kModified) {
        finish<1>(scores);
        to_weights(p, scores, mask, key, lse);
      }
      finish<0>(scores, grads);
      v.release();
      if (left == 1) {
        q.release();
        dout.release();
      }
      grads.each([&](float& x, int r, int) { x -= stats.delta[r]; });
      to_score_gradients<C::kModified>(p, scores, grads, mask, key, lse);
      auto ds = to_operand<T>(grads);
      start_adding<T, C::kKeys>(dq, ds, columns(shared.k[k.stage()]));
      finish<0>(dq);
      k.release();
    }
    tile.own_rows(own, index);
    write_dq<T>(params, job.sequence.q, own, dq);
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void backward_queries(const __grid_constant__ BackwardParams params,
                                                      const __grid_constant__ TensorMaps maps) {
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v, maps.out);
  chain_kernels();
  specialise<2>([&](int own_warp) { load_for_queries<C>(params, maps, shared, own_warp); },
                [&](int index) { compute_queries<C>(params, shared, index); });
}

}  // namespace fa::hopper
