// The Hopper forward over an FP8 cache, up to head size 256: its shared memory and its producer.
#pragma once

#include "hopper/forward/producer.cuh"
#include "hopper/forward/widening.cuh"

namespace fa::hopper {

// Widening costs the same for any number of queries, so the tile is as tall as registers allow. In
// the sequential order, a draft leaves the warpgroups that it does not need idle.
template <class V>
struct WideningForward : V {
  using Multiplied = fp16;
  using Output = typename V::Element;
  static constexpr Features kFeatures = kFp8Cache;  // a softcap is chosen at run time
  static constexpr int kWarpgroups = V::kHeadDim <= 128 ? 3 : 2, kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = V::kHeadDim <= 128 ? 128 : 64;
  static constexpr int kStages = 2, kQStages = 1, kLoadRegisters = kWarpgroups == 3 ? 32 : 40;
  static constexpr Order kOrder = Order::kSequential;
  static constexpr bool kFp8 = false, kPingPong = true, kStagesOutput = false, kScalesFirst = false;

  using KeyTile = TileOf<fp16, kKeys, V::kHeadDim>;
  struct Storage {
    TileOf<fp16, 64, V::kHeadDim> q[kWarpgroups][kQStages];
    KeyTile k[kStages], v[kStages];
    StagedBytes<KeyTile> k_bytes, v_bytes;
    Pipeline<kQStages> q_pipeline[kWarpgroups];
    Pipeline<1> out_pipeline[kWarpgroups];  // this one and the third below are not used
    Pipeline<kStages> k_pipeline, v_pipeline, transposed_pipeline;
    JobQueue queue;
    RowFactors row_factors[kQueries / 2];

    FA_DEVICE void initialise() {
      constexpr int kConsumerWarps = kWarpgroupWarps * kWarpgroups;
      FA_UNROLL for (auto& pipeline : q_pipeline) pipeline.initialise(kWarpgroupWarps);
      k_pipeline.initialise(kConsumerWarps, kWarpgroupWarps);
      v_pipeline.initialise(kConsumerWarps, kWarpgroupWarps);
      queue.pipeline.initialise(kConsumerWarps + kFollowerWarps);
    }
  };
};

// Every warp loads. Warp 0 also leads, 1 calls load_queries(job), and 2 prefetches the page table.
template <class C, class LoadQueries>
FA_DEVICE void produce_widened(const ForwardParams& params, const TensorMaps& maps,
                               typename C::Storage& shared, int own_warp,
                               LoadQueries load_queries) {
  const Pass& p = params.pass;
  int done = 0;
  if (own_warp == 0) {
    lead_jobs<false>(
        shared.queue, params.schedule, [&] { return count_forward_jobs(params); },
        [&](int index) { return plan_forward_job<C>(params, index); },
        [&](const Job& job) { load_widened<C>(params, maps, shared, job, done, [] {}); });
    return;
  }
  follow_jobs(shared.queue, [&](const Job& job) {
    load_widened<C>(params, maps, shared, job, done, [&] {
      if (own_warp == 1) load_queries(job);
      if (own_warp == 2 && p.cache.page_table) prefetch_page_table(p.cache, job, C::kKeys);
    });
  });
}

}  // namespace fa::hopper
