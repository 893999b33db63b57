// The producer of the kernels for dK and dV. A tile of K and V stays, and Q and dO of every head
// in its GQA group stream past, so that grouped heads need no atomics. The consumers are in
// keys_consumer.cuh and handoff_consumers.cuh.
#pragma once

#include "hopper/backward/dq_sweeper.cuh"
#include "hopper/backward/frame.cuh"
#include "hopper/backward/walk_jobs.cuh"
#include "hopper/frame/wgmma.cuh"
#include "shared/gradient.cuh"
#include "shared/query_parts.cuh"

namespace fa::hopper {

template <class V, int Queries, int Keys, int Stages, int KStages>
struct KeyTiles {
  using T = typename V::Element;
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;

  TileOf<T, Keys, V::kHeadDim> k[KStages];
  TileOf<T, Keys, V::kValueDim> v[1];
  TileOf<T, Queries, V::kHeadDim> q[Stages];
  TileOf<T, Queries, V::kValueDim> dout[Stages];
  alignas(16) float lse[Stages][Queries], minus_delta[Stages][Queries];  // arrive with q; with dout
  Step steps[Stages];  // arrive with q, under a block mask
  Pipeline<KStages> k_pipeline;
  Pipeline<1> v_pipeline;
  Pipeline<Stages> q_pipeline, dout_pipeline;
  Pipeline<2> ds_pipeline;       // of the fused form
  Pipeline<2> reduced_pipeline;  // a job's reductions into dQ are complete
  bool stop_sweeping;
  JobQueue queue;

  // `key_warps` read each of K and V.
  FA_DEVICE void initialise(int key_warps, bool sweeps = false) {
    k_pipeline.initialise(key_warps);
    v_pipeline.initialise(key_warps);
    q_pipeline.initialise(kConsumerWarps);
    dout_pipeline.initialise(kConsumerWarps);
    ds_pipeline.initialise(kConsumerWarps, kConsumerWarps);
    queue.pipeline.initialise(kConsumerWarps + kFollowerWarps - sweeps);
    reduced_pipeline.initialise(1, kConsumerWarps);
    stop_sweeping = false;
  }
};

// The order of a job's steps: from the last queries to the first, so that causal jobs in flight
// read the same rows, and at each position every head of the group.
template <int Queries>
class QueryWalk {
 public:
  FA_DEVICE QueryWalk(const BackwardParams& params, const Job& job) : members_(params.members) {
    left_ = uniform(job.tiles.count) * members_;
    position_ = uniform(job.tiles.begin + (job.tiles.count - 1) * Queries);
  }

  FA_DEVICE bool done() const { return left_ == 0; }
  FA_DEVICE bool last() const { return left_ == 1; }
  // Zero, but not to the compiler: descriptors that add it are made anew in each step, and are not
  // kept in registers that the accumulators need.
  FA_DEVICE int unforeseen_zero() const { return opaque(left_) >> 31; }
  // The head counts from the job's first.
  FA_DEVICE QueryRow place() const { return {position_, member_}; }

  FA_DEVICE void advance() {
    --left_;
    if (++member_ == members_) {
      member_ = 0;
      position_ -= Queries;
    }
  }

 private:
  const int members_;
  int left_, position_, member_ = 0;
};

// Under a block mask the producer walks the lists, and a job's count of tiles is that of all steps.
class AnnouncedWalk {
 public:
  FA_DEVICE AnnouncedWalk(const BackwardParams&, const Job& job)
      : left_(uniform(job.tiles.count)) {}

  FA_DEVICE bool done() const { return left_ == 0; }
  FA_DEVICE bool last() const { return left_ == 1; }
  FA_DEVICE int unforeseen_zero() const { return opaque(left_) >> 31; }
  FA_DEVICE void advance() { --left_; }

 private:
  int left_;
};

template <int Queries, int Keys>
FA_DEVICE Job plan_key_job(const BackwardParams& params, int index) {
  const Pass& p = params.pass;
  const Work work = find_work(params.schedule, p.keys, p.batch, index);
  if (!work.exists) return {};
  const Sequence s = find_sequence<kNoCache>(p, work.sequence);
  const StreamedQueries<Queries> queries(params, work, s, Keys);
  return {work.first < s.k.length && !queries.idle, s, queries.first_head, work.first,
          TileRange::covering<Queries>(queries.positions)};
}

// The queries that see a thread's two keys, in a warpgroup's 64 from `first`.
FA_DEVICE RowMask key_mask(const Pass& p, const Job& job, int first) {
  const Band band(p, job.sequence);
  return {{band.queries_of(first + warpgroup_row(0)), band.queries_of(first + warpgroup_row(1))}};
}

template <class C, class Tiles>
FA_DEVICE void produce_for_keys(const BackwardParams& params, const TensorMaps& maps, Tiles& shared,
                                int own_warp) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  const auto stream = [&](const Job& job, auto& ring, auto& tiles, Mapped from, auto& stats,
                          const float* stats_from) {
    const auto load_rows = [&](int head, int position) {
      load<T>(ring, tiles, from, job.sequence.q, head, position, stats,
              stats_from + stats_start(params, job.sequence, head));
    };
    if constexpr (kHas<C, kBlockMask>) {
      steps_of<C>(params, job).each([&](Step step) {
        if (own_warp == 0) announce_step(ring, shared.steps, step);
        load_rows(step.head, step.first);
      });
    } else {
      FA_ROLLED for (QueryWalk<C::kQueries> walk(params, job); !walk.done(); walk.advance()) {
        load_rows(job.head + walk.place().head, walk.place().position);
      }
    }
  };
  const auto keep = [&](const Job& job, auto& ring, auto& tiles, Mapped from) {
    if (job.tiles.count == 0) return;
    load<T>(ring, tiles, from, job.sequence.k, p.group.divide(job.head), job.first);
  };
  if (own_warp == 0) {
    Producer ring(shared.q_pipeline);
    lead_jobs(
        shared.queue, params.schedule, [&] { return params.schedule.count; },
        [&](int index) {
          if constexpr (kHas<C, kBlockMask>) {
            return plan_walk_job<C>(params, index);
          } else {
            return plan_key_job<C::kQueries, C::kKeys>(params, index);
          }
        },
        [&](const Job& job) {
          if constexpr (C::kFused) wait_until_zeroed(params, job);
          stream(job, ring, shared.q, {maps.q, p.q}, shared.lse, params.scratch.lse);
        });
  } else if (own_warp == 1) {
    Producer ring(shared.dout_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) {
      stream(job, ring, shared.dout, {maps.out, params.dout}, shared.minus_delta,
             params.scratch.minus_delta);
    });
  } else if constexpr (!C::kFused) {
    Producer k(shared.k_pipeline);
    Producer v(shared.v_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) {
      own_warp == 2 ? keep(job, k, shared.k, {maps.k, p.k}) : keep(job, v, shared.v, {maps.v, p.v});
    });
  } else if (own_warp == 2) {
    Producer k(shared.k_pipeline);
    Producer v(shared.v_pipeline);
    Consumer reduced(shared.reduced_pipeline);
    int previous_unit = -1;
    const auto count_previous = [&] {
      if (previous_unit < 0 || !params.scratch.sweep.next_slice) return;
      reduced.wait();
      count_release(params.scratch.sweep.finished + previous_unit);
      reduced.release();
    };
    follow_jobs(shared.queue, [&](const Job& job) {
      keep(job, k, shared.k, {maps.k, p.k});
      keep(job, v, shared.v, {maps.v, p.v});
      count_previous();
      previous_unit = unit_of(params, job);
    });
    count_previous();
    static_cast<volatile bool&>(shared.stop_sweeping) = true;
  } else if (params.scratch.sweep.next_slice) {
    zero_sums<C::kHeadDim>(params);
    convert_sums<T, C::kHeadDim>(params, shared.stop_sweeping);
  }
}

}  // namespace fa::hopper
