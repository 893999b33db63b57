// The Hopper forward's shared memory, and the warps that fill it.
#pragma once

#include "hopper/jobs.cuh"
#include "hopper/tiles.h"
#include "hopper/transposed_values.cuh"
#include "hopper/wgmma.cuh"

namespace fa::hopper {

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
  static constexpr bool kTurns = kTile.turns, kStagesOutput = kTile.stages_output;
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
    Gates<kQStages> q_gates[kWarpgroups];
    Gates<1> out_gates[kWarpgroups];
    Gates<kStages> k_gates, v_gates, transposed_gates;
    JobQueue queue;

    FA_DEVICE void initialise(bool transposed_ahead) {
      constexpr int kWarps = 4 * kWarpgroups;
      FA_UNROLL for (int i = 0; i < kWarpgroups; ++i) {
        q_gates[i].initialise(4);
        out_gates[i].initialise(1, 4);
      }
      k_gates.initialise(kWarps);
      v_gates.initialise(kFp8 ? 2 : kWarps);
      if (kFp8) transposed_gates.initialise(kWarps, transposed_ahead ? 1 : 2);
      queue.gates.initialise(kWarps + (transposed_ahead ? 1 : kFp8 || kStagesOutput ? 3 : 2));
    }
  };
};

template <class C>
FA_DEVICE Job plan_forward_job(const ForwardParams& params, int index) {
  Job job = plan_query_job<C::kQueries, C::kKeys>(params.problem, params.schedule, index,
                                                  params.partials.splits, params.key_alignment);
  // A job with no keys runs one masked block of zeros, which keeps the pipeline in step.
  if (job.blocks.count == 0) {
    job.sequence.k.length = 0;
    job.blocks = {0, 1};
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
FA_DEVICE void stream_keys(const ForwardParams& params, const Job& job, Writer<C::kStages>& ring,
                           Tiles& tiles, Mapped from) {
  using T = typename C::Element;
  const Problem& p = params.problem;
  const int head = p.group.divide(job.head);
  FA_ROLLED for (int block = 0; block < job.blocks.count; ++block) {
    const int key = job.blocks.begin + block * C::kKeys;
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
    FA_ROLLED for (const int end = done + uniform(job.blocks.count); done != end; ++done) {
      Reader from(shared.v_gates, done);
      Writer to(shared.transposed_gates, done);
      transpose_bytes<C::kValueDim>(shared.v[from.wait()], shared.v_transposed[to.wait()], half);
      publish_to_async_units();
      to.publish();
      from.release();
    }
  });
}

template <class C>
FA_DEVICE void stream_transposed(const ForwardParams& params, Mapped from,
                                 typename C::Storage& shared) {
  static_assert(C::kKeys == kTransposedKeys, "A block of keys is one granule.");
  const Problem& p = params.problem;
  Writer ring(shared.transposed_gates);
  follow_jobs(shared.queue, [&](const Job& job) {
    FA_ROLLED for (int block = 0; block < job.blocks.count; ++block) {
      load<e4m3>(ring, shared.v_transposed, from, transposed_span<C::kValueDim>(p, job.sequence),
                 p.group.divide(job.head), (job.blocks.begin / C::kKeys + block) * C::kValueDim);
    }
  });
}

template <class C>
FA_DEVICE void store_outputs(const ForwardParams& params, Mapped to, typename C::Storage& shared) {
  int stored = 0;
  follow_jobs(shared.queue, [&](const Job& job) {
    if (params.partials.splits > 1) return;
    FA_ROLLED for (int warpgroup = 0; warpgroup < C::kWarpgroups; ++warpgroup) {
      Reader ring(shared.out_gates[warpgroup], stored);
      store<typename C::Output>(ring, shared.out[warpgroup], to, job.sequence.q, job.head,
                                QueryTile{job, params.schedule.pack}.first_of(warpgroup));
    }
    ++stored;
  });
}

// For FP8, two warps transpose V, and the leading warp loads Q as well as K.
template <class C>
FA_DEVICE void load_forward(const ForwardParams& params, const TensorMaps& maps,
                            typename C::Storage& shared, int own_warp) {
  const Problem& p = params.problem;
  auto load_q =
      query_loader<typename C::Element>(params.schedule, {maps.q, p.q}, shared.q, shared.q_gates);
  if (own_warp == 0) {
    Writer ring(shared.k_gates);
    lead_jobs(
        shared.queue, params.schedule,
        [&](int index) { return plan_forward_job<C>(params, index); },
        [&](const Job& job) {
          if constexpr (C::kFp8) load_q(job);
          stream_keys<C>(params, job, ring, shared.k, {maps.k, p.k});
        });
  } else if (C::kTakesTransposed && params.transposed_v.data) {
    if constexpr (C::kTakesTransposed) {
      if (own_warp == 1) stream_transposed<C>(params, {maps.out, params.transposed_v}, shared);
    }
  } else if (own_warp == 1) {
    Writer ring(shared.v_gates);
    follow_jobs(shared.queue, [&](const Job& job) {
      stream_keys<C>(params, job, ring, shared.v, {maps.v, p.v});
    });
  } else if constexpr (C::kFp8) {
    transpose_values<C>(shared, own_warp - 2);
  } else if (own_warp == 2) {
    follow_jobs(shared.queue, load_q);
  } else if constexpr (C::kStagesOutput) {
    store_outputs<C>(params, {maps.out, p.out}, shared);
  }
}

}  // namespace fa::hopper
