// The Hopper forward's shared memory, and the producer that fills it.
#pragma once

#include "hopper/jobs.cuh"
#include "hopper/tiles.h"
#include "hopper/transposed_values.cuh"
#include "hopper/wgmma.cuh"

namespace fa::hopper {

// What a warp of the producer does.
enum class Duty { kLeadAndLoadK, kLoadV, kLoadQ, kStoreOutput, kTranspose, kLoadTransposed, kNone };

template <class V, bool Tall = false>
struct Forward : V {
  using T = typename V::Element;
  static constexpr bool kFp8 = sizeof(T) == 1;
  static constexpr ForwardTile kTile = kFp8   ? fp8_forward_tile(V::kHeadDim)
                                       : Tall ? tall_forward_tile(V::kHeadDim)
                                              : forward_tile(V::kHeadDim, V::kValueDim);
  static constexpr int kWarpgroups = kTile.warpgroups, kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = kTile.keys;
  static constexpr int kStages = kTile.stages, kQStages = kTile.q_stages;
  static constexpr Order kOrder = kTile.order;
  static constexpr bool kPingPong = kTile.ping_pong, kStagesOutput = kTile.stages_output;
  // Below this size the softmax hides the transposition of V, so doing it ahead gains nothing.
  static constexpr bool kTakesTransposed = kFp8 && V::kValueDim > 128;
  using Output = std::conditional_t<kFp8, bf16, T>;

  struct Plain {};
  struct WithOutput {
    TileOf<T, 64, V::kValueDim> out[kWarpgroups][1];
  };
  struct WithTransposed {
    TileOf<T, V::kValueDim, kKeys> v_transposed[kStages];
  };
  using Extra = std::conditional_t<kFp8, WithTransposed,
                                   std::conditional_t<kStagesOutput, WithOutput, Plain>>;

  struct Storage : Extra {
    TileOf<T, 64, V::kHeadDim> q[kWarpgroups][kQStages];
    TileOf<T, kKeys, V::kHeadDim> k[kStages];
    TileOf<T, kKeys, V::kValueDim> v[kStages];
    Pipeline<kQStages> q_pipeline[kWarpgroups];
    Pipeline<1> out_pipeline[kWarpgroups];
    Pipeline<kStages> k_pipeline, v_pipeline, transposed_pipeline;
    JobQueue queue;

    FA_DEVICE void initialise(bool transposed_ahead) {
      constexpr int kConsumerWarps = kWarpgroupWarps * kWarpgroups;
      const auto warps_that = [&](Duty duty) {
        int count = 0;
        FA_UNROLL for (int warp = 0; warp < kWarpgroupWarps; ++warp) {
          count += duty_of(warp, transposed_ahead) == duty;
        }
        return count;
      };
      FA_UNROLL for (int i = 0; i < kWarpgroups; ++i) {
        q_pipeline[i].initialise(kWarpgroupWarps);
        out_pipeline[i].initialise(1, kWarpgroupWarps);
      }
      k_pipeline.initialise(kConsumerWarps);
      v_pipeline.initialise(kFp8 ? kTransposingWarps : kConsumerWarps);
      if (kFp8) {
        transposed_pipeline.initialise(
            kConsumerWarps, warps_that(Duty::kTranspose) + warps_that(Duty::kLoadTransposed));
      }
      queue.pipeline.initialise(kConsumerWarps + kFollowerWarps - warps_that(Duty::kNone));
    }
  };

  // For FP8 the leader loads Q as well as K.
  static FA_DEVICE Duty duty_of(int warp, bool transposed_ahead) {
    if (warp == 0) return Duty::kLeadAndLoadK;
    if (transposed_ahead) return warp == 1 ? Duty::kLoadTransposed : Duty::kNone;
    if (warp == 1) return Duty::kLoadV;
    if (kFp8) return Duty::kTranspose;
    return warp == 2 ? Duty::kLoadQ : kStagesOutput ? Duty::kStoreOutput : Duty::kNone;
  }
};

template <class C>
FA_DEVICE Job plan_forward_job(const ForwardParams& params, int index) {
  Job job = plan_query_job<C::kQueries, C::kKeys>(params.problem, params.schedule, index,
                                                  params.partials.splits, params.key_alignment);
  // A job with no keys runs one masked tile of zeros, which keeps the pipeline in step.
  if (job.tiles.count == 0) {
    job.sequence.k.length = 0;
    job.tiles = {0, 1};
  }
  if constexpr (C::kFp8) {
    const Problem& p = params.problem;
    const auto descale = [&](const Descale& by) {
      if (!by.data || !job.exists || is_filler(job.sequence.index, p.batch)) return 1.f;
      return by
          .data[job.sequence.index * by.batch_stride + p.group.divide(job.head) * by.head_stride];
    };
    job.scale = p.scale * descale(params.q_descale) * descale(params.k_descale);
    job.gain = descale(params.v_descale);
  }
  return job;
}

template <class C, class Tiles>
FA_DEVICE void stream_keys(const ForwardParams& params, const Job& job, Producer<C::kStages>& ring,
                           Tiles& tiles, Mapped from) {
  using T = typename C::Element;
  const Problem& p = params.problem;
  const int head = p.group.divide(job.head);
  FA_ROLLED for (int tile = 0; tile < job.tiles.count; ++tile) {
    const int key = job.tiles.begin + tile * C::kKeys;
    if (p.cache.page_table) {
      load_pages<T>(ring, tiles, from, p.cache, params.key_alignment, job.sequence.k, head, key);
    } else {
      load<T>(ring, tiles, from, job.sequence.k, head, key);
    }
  }
}

template <class C>
FA_DEVICE void transpose_values(typename C::Storage& shared, int half) {
  int done = 0;
  follow_jobs(shared.queue, [&](const Job& job) {
    FA_ROLLED for (const int end = done + uniform(job.tiles.count); done != end; ++done) {
      Consumer from(shared.v_pipeline, done);
      Producer to(shared.transposed_pipeline, done);
      transpose_bytes<C::kValueDim>(shared.v[from.wait()], shared.v_transposed[to.wait()], half);
      fence_async_proxy();
      to.commit();
      from.release();
    }
  });
}

template <class C>
FA_DEVICE void stream_transposed(const ForwardParams& params, Mapped from,
                                 typename C::Storage& shared) {
  static_assert(C::kKeys == kTransposedKeys, "A tile of keys is one granule.");
  const Problem& p = params.problem;
  Producer ring(shared.transposed_pipeline);
  follow_jobs(shared.queue, [&](const Job& job) {
    FA_ROLLED for (int tile = 0; tile < job.tiles.count; ++tile) {
      load<e4m3>(ring, shared.v_transposed, from, transposed_span<C::kValueDim>(p, job.sequence),
                 p.group.divide(job.head), (job.tiles.begin / C::kKeys + tile) * C::kValueDim);
    }
  });
}

template <class C>
FA_DEVICE void store_outputs(const ForwardParams& params, Mapped to, typename C::Storage& shared) {
  int stored = 0;
  follow_jobs(shared.queue, [&](const Job& job) {
    if (params.partials.splits > 1) return;
    FA_ROLLED for (int warpgroup = 0; warpgroup < C::kWarpgroups; ++warpgroup) {
      Consumer ring(shared.out_pipeline[warpgroup], stored);
      store<typename C::Output>(ring, shared.out[warpgroup], to, job.sequence.q, job.head,
                                QueryTile{job, params.schedule.fold}.first_of(warpgroup));
    }
    ++stored;
  });
}

template <class C>
FA_DEVICE void produce_forward(const ForwardParams& params, const TensorMaps& maps,
                               typename C::Storage& shared, int own_warp) {
  const Problem& p = params.problem;
  auto load_q = query_loader<typename C::Element>(params.schedule, {maps.q, p.q}, shared.q,
                                                  shared.q_pipeline);
  const Duty duty = C::duty_of(own_warp, C::kTakesTransposed && params.transposed_v.data);
  if (duty == Duty::kLeadAndLoadK) {
    Producer ring(shared.k_pipeline);
    lead_jobs(
        shared.queue, params.schedule,
        [&](int index) { return plan_forward_job<C>(params, index); },
        [&](const Job& job) {
          if constexpr (C::kFp8) load_q(job);
          stream_keys<C>(params, job, ring, shared.k, {maps.k, p.k});
        });
  } else if (duty == Duty::kLoadV) {
    Producer ring(shared.v_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) {
      stream_keys<C>(params, job, ring, shared.v, {maps.v, p.v});
    });
  } else if constexpr (C::kFp8) {
    if (duty == Duty::kTranspose) transpose_values<C>(shared, own_warp - 2);
    if constexpr (C::kTakesTransposed) {
      if (duty == Duty::kLoadTransposed) {
        stream_transposed<C>(params, {maps.out, params.transposed_v}, shared);
      }
    }
  } else if (duty == Duty::kLoadQ) {
    follow_jobs(shared.queue, load_q);
  } else if constexpr (C::kStagesOutput) {
    store_outputs<C>(params, {maps.out, p.out}, shared);
  }
}

}  // namespace fa::hopper
