// The Hopper forward at head size 512, and latent attention. The output of 64 rows fills the
// registers of two warpgroups, so each takes half of its columns. For each tile of keys:
//
//   consumer 0                               consumer 1
//   1. S = Q K^T, and if latent + qv V^T
//   2. computes P, and sends it              1. receives P
//   3. O += P V, for the left half           2. O += P V, for the right half
//
// At a job's end the first also sends its softmax. The producer's warps load K, V, and Q with qv;
// the last two also help to gather pages. Over an FP8 cache, all four widen K and V in place.
#include "hopper/forward/fp8_cache.cuh"
#include "hopper/frame/mailbox.cuh"
#include "hopper/frame/walk.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class V, bool Widens = false>
struct WideForward : V {
  using T = typename V::Element;
  using Multiplied = std::conditional_t<Widens, fp16, T>;
  static constexpr Features kFeatures = Widens ? kFp8Cache : 0;
  static constexpr bool kLatent = V::kValueDim > V::kHeadDim, kFp8 = false, kScalesFirst = false;
  // As many keys as fit twice beside Q.
  static constexpr int kQueries = 64, kKeys = kLatent ? 64 : 32, kStages = 2;
  static constexpr int kThreads = 384, kGatherWarps = 2, kHalf = V::kValueDim / 2;

  struct Weights {
    OperandOf<T, kKeys> operand;
    RowFactors correction;  // for the output so far
  };
  struct Plain {};
  struct Latent {
    TileOf<T, 64, V::kValueDim> qv[1][1];
  };
  struct Storage : std::conditional_t<kLatent, Latent, Plain> {
    TileOf<T, 64, V::kHeadDim> q[1][1];
    TileOf<T, kKeys, V::kHeadDim> k[kStages];
    TileOf<T, kKeys, V::kValueDim> v[kStages];
    Mailbox<sizeof(Weights)> mailbox;
    Pipeline<1> q_pipeline[1], qv_pipeline[1];
    Pipeline<kStages> k_pipeline, v_pipeline;
    JobQueue queue;
    alignas(16) const char* k_sources[kKeys], *v_sources[kKeys];  // for gathering pages

    FA_DEVICE void initialise(bool gathers) {
      const int loaders = Widens ? kWarpgroupWarps : gathers ? kGatherWarps : 1;
      q_pipeline[0].initialise(kWarpgroupWarps);
      qv_pipeline[0].initialise(kWarpgroupWarps);
      k_pipeline.initialise(kWarpgroupWarps, loaders);
      v_pipeline.initialise(2 * kWarpgroupWarps, loaders);
      queue.pipeline.initialise(2 * kWarpgroupWarps + kFollowerWarps);
    }
  };
};

// Loads each job's rows of Q and qv.
template <class C>
FA_DEVICE auto wide_query_loader(const ForwardParams& params, const TensorMaps& maps,
                                 typename C::Storage& shared) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  auto load_q = query_loader<T>(p, params.fold, {maps.q, p.q}, shared.q, shared.q_pipeline);
  if constexpr (C::kLatent) {
    auto load_qv =
        query_loader<T>(p, params.fold, {maps.out, params.qv}, shared.qv, shared.qv_pipeline);
    return [=](const Job& job) mutable { load_q(job), load_qv(job); };
  } else {
    return load_q;
  }
}

template <class C>
FA_DEVICE void produce_wide(const ForwardParams& params, const TensorMaps& maps,
                            typename C::Storage& shared, int own_warp) {
  const Pass& p = params.pass;
  const int helps = own_warp / 2;
  if (own_warp == 0) {
    auto load_k = key_loader<C, true>(params, {maps.k, p.k}, p.head_dim, shared.k,
                                      shared.k_pipeline, shared.k_sources, 0);
    lead_jobs<false>(
        shared.queue, params.schedule, [&] { return count_forward_jobs(params); },
        [&](int index) { return plan_forward_job<C>(params, index); }, load_k);
  } else if (own_warp == 2) {
    auto load_k = key_loader<C>(params, {maps.k, p.k}, p.head_dim, shared.k, shared.k_pipeline,
                                shared.k_sources, 1);
    auto load_queries = wide_query_loader<C>(params, maps, shared);
    follow_jobs(shared.queue, [&](const Job& job) {
      load_queries(job);
      load_k(job);
    });
  } else {
    auto load_v = key_loader<C>(params, {maps.v, p.v}, p.value_dim, shared.v, shared.v_pipeline,
                                shared.v_sources, helps);
    follow_jobs(shared.queue, [&](const Job& job) {
      if (p.cache.page_table && helps) prefetch_page_table(p.cache, job, C::kKeys);
      load_v(job);
    });
  }
}

template <class C, int Index>
FA_DEVICE void consume_wide(const ForwardParams& params, typename C::Storage& shared) {
  using T = typename C::Multiplied;
  constexpr bool kWidens = kHas<C, kFp8Cache>;
  const Pass& p = params.pass;
  Consumer q(shared.q_pipeline[0]), qv(shared.qv_pipeline[0]);
  Consumer k(shared.k_pipeline), v(shared.v_pipeline);
  if (Index == 1) shared.mailbox.open();
  follow_jobs(shared.queue, [&](const Job& job) {
    const QueryTile tile{job, p, params.fold};
    QueryRow own[2];
    tile.own_rows(own, 0);
    const RowMask mask = query_mask(Band(p, job.sequence), own);
    Accumulator<C::kHalf> out = {};
    Softmax softmax;
    if (Index == 0) q.wait();
    if (Index == 0 && C::kLatent) qv.wait();
    // Over an FP8 cache, K and V have their own descales, so each product has its own factors.
    RowFactors k_factors, v_factors;
    if constexpr (Index == 0 && kWidens) {
      const auto rewrite = [](auto& tile, float scale) {
        const auto [first, second] = rewrite_in_fp16<typename C::Element>(tile, 0).factor;
        return RowFactors{first * scale * kLog2e, second * scale * kLog2e};
      };
      k_factors = rewrite(shared.q[0][0], job.scale);
      if constexpr (C::kLatent) v_factors = rewrite(shared.qv[0][0], p.scale * job.gain);
    }
    int key = uniform(job.tiles.begin);
    for (int left = uniform(job.tiles.count); left > 0; --left, key += C::kKeys) {
      typename C::Weights weights;
      if constexpr (Index == 0) {
        // The zero keeps the descriptors from staying in registers.
        const int zero = opaque(left) >> 31;
        Accumulator<C::kKeys> scores, more;
        if constexpr (C::kLatent) v.wait();
        start_product<T, C::kHeadDim>(scores, rows(shared.q[0][0], zero), rows(shared.k[k.wait()]));
        if constexpr (C::kLatent) {
          const auto left_side = rows(shared.qv[0][0], zero);
          start_group<T, C::kValueDim, !kWidens>(kWidens ? more : scores, left_side,
                                                 rows(shared.v[v.stage()]));
        }
        finish<0>(scores);
        if constexpr (kWidens) k_factors.apply(scores);
        if constexpr (kWidens && C::kLatent) {
          fence_registers(more);
          scores.each([&](float& x, int r, int c) { x += more(r, c) * v_factors.factor[r]; });
        }
        k.release();
        if (left == 1) q.release();
        if (left == 1 && C::kLatent) qv.release();
        mask.apply(scores, key);
        weights.correction = {1, 1};
        softmax.update_lazily(scores, kWidens ? 1 : p.scale * kLog2e,
                              [&](const RowFactors& factors) { weights.correction = factors; });
        weights.operand = to_operand<T>(scores);
        shared.mailbox.send(weights);
      } else {
        shared.mailbox.receive(weights);
      }
      const auto [first, second] = weights.correction.factor;
      if (__any_sync(kAllLanes, first != 1 || second != 1)) weights.correction.apply(out);
      start_adding<T, C::kKeys>(out, weights.operand,
                                columns(shared.v[v.wait()], Index * C::kHalf / 64));
      finish<0>(out);
      v.release();
    }
    Index == 0 ? shared.mailbox.send(softmax) : shared.mailbox.receive(softmax);
    tile.own_rows<true>(own, 0);
    Epilogue(params, job.sequence, job.part, own, softmax, kWidens ? job.gain : 1)
        .write<typename C::Element>(params, job.sequence, job.part, own, out, Index * C::kHalf);
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void wide_forward(const __grid_constant__ ForwardParams params,
                                                  const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, kHas<C, kFp8Cache> ? Role::kWideningWideForward : Role::kWideForward>();
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise(params.page_box == kGatheredPages);
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v, maps.out);
  zero_idle_rows(shared.q, params.fold);
  if constexpr (C::kLatent) zero_idle_rows(shared.qv, params.fold);
  pdl_wait_and_launch();
  specialise<2, kWalkRegisters>(
      [&](int own_warp) {
        if constexpr (kHas<C, kFp8Cache>) {
          produce_widened<C>(params, maps, shared, own_warp,
                             wide_query_loader<C>(params, maps, shared));
        } else {
          produce_wide<C>(params, maps, shared, own_warp);
        }
      },
      [&](int index) {
        index == 0 ? consume_wide<C, 0>(params, shared) : consume_wide<C, 1>(params, shared);
      });
}

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(wide_forward<WideForward<V>>);
  instantiate(wide_forward<WideForward<V, true>>);
});

}  // namespace fa::hopper
