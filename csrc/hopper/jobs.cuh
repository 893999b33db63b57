// The frame of every Hopper kernel: persistent blocks with warp specialisation. The first warpgroup
// is the producer. Its warp 0, the leader, draws the jobs, and each of its warps loads one tensor,
// so that no load waits behind another. The other warpgroups are consumers. They compute, with the
// registers that the producer gives up.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "hopper/tma.cuh"
#include "shared/schedule.cuh"
#include "shared/scores.cuh"

namespace fa::hopper {

// A tile that stays in shared memory, and the tiles that stream past it.
struct Job {
  bool exists;
  Sequence sequence;
  int head;   // the first query head
  int first;  // position of the tile
  TileRange tiles;
  int split;
  float scale, gain;  // of an FP8 forward's products and output, with the descales
};

// The producer's warps other than the leader.
inline constexpr int kFollowerWarps = kWarpgroupWarps - 1;

struct JobQueue {
  static constexpr int kDepth = 4;
  Job jobs[kDepth];
  Pipeline<kDepth> pipeline;
};

// The leader: plan(index) makes each job, which this warp announces and then serves. It
// draws the next index only afterwards, as a job that is claimed early cannot go to an idler SM.
template <class Plan, class Serve>
FA_DEVICE void lead_jobs(JobQueue& queue, const Schedule& schedule, Plan plan, Serve serve) {
  Producer ring(queue.pipeline);
  const auto announce = [&](const Job& job) -> const Job& {
    Job& slot = queue.jobs[ring.wait()];
    if (lane() == 0) slot = job;
    ring.commit();
    return slot;
  };
  for (int index = blockIdx.x; index < schedule.count;) {
    if (const Job job = plan(index); job.exists) serve(announce(job));
    if (schedule.counter) {
      pdl_wait();
      index = uniform(lane() == 0 ? atomicAdd(schedule.counter, 1) : 0);
    }
    index += gridDim.x;
  }
  announce(Job{});
}

template <class Serve>
FA_DEVICE void follow_jobs(JobQueue& queue, Serve serve) {
  Consumer ring(queue.pipeline);
  while (true) {
    const Job& job = queue.jobs[ring.wait()];
    if (!uniform(job.exists)) return;
    serve(job);
    __syncwarp();
    ring.release();
  }
}

// Runs load(warp) in the first warpgroup and compute(index) in the Warpgroups after it.
template <int Warpgroups, class Load, class Compute>
FA_DEVICE void specialise(Load load, Compute compute) {
  __syncthreads();
  if (const int own = warp(); own < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Warpgroups == 2 ? 24 : 32>();
    load(own);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Warpgroups == 2 ? 240 : 160>();
    compute(own / 4 - 1);
  }
}

// The row of a warpgroup's 64 that is this thread's `r`th.
FA_DEVICE int warpgroup_row(int r) {
  unsigned thread;  // read anew each time, so that nothing derived from it is kept in a register
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread / 32 % 4 * 16 + thread % 32 / 4 + 8 * r;
}

// A query tile folds in `fold` heads of a GQA group, a power of two: each warpgroup's 64 rows hold
// the same few positions of one head after another. Fewer positions waste less on ragged epilogue.
struct QueryTile {
  const Job& job;
  const Divisor& fold;

  FA_DEVICE int first_of(int warpgroup) const { return job.first + (warpgroup * 64 >> fold.shift); }

  FA_DEVICE void own_rows(QueryRow (&rows)[2], int warpgroup) const {
    const int first = warpgroup_row(0);
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const int spread = (first + 8 * r) << fold.shift;
      rows[r] = {first_of(warpgroup) + (spread % 64 >> fold.shift), job.head + spread / 64};
    }
  }
};

// Loads each job's rows of Q or dO, into a ring for each warpgroup.
template <class T, class AnyTile, int Warpgroups, int Stages>
FA_DEVICE auto query_loader(const Schedule& schedule, Mapped from,
                            AnyTile (&tiles)[Warpgroups][Stages],
                            Pipeline<Stages> (&pipeline)[Warpgroups]) {
  return [&, from, loaded = 0](const Job& job) mutable {
    if (job.tiles.count == 0) return;
    FA_ROLLED for (int warpgroup = 0; warpgroup < Warpgroups; ++warpgroup) {
      Producer ring(pipeline[warpgroup], loaded);
      load<T>(ring, tiles[warpgroup], from, job.sequence.q, job.head,
              QueryTile{job, schedule.fold}.first_of(warpgroup));
    }
    ++loaded;
  };
}

template <int Queries, int Keys>
FA_DEVICE Job plan_query_job(const Problem& p, const Schedule& schedule, int index, int splits,
                             int alignment) {
  const Work work = find_work<Queries>(schedule, p.queries, p.batch, index);
  if (!work.exists) return {};
  const Sequence s = find_sequence(p, work.sequence);
  const int shift = schedule.fold.shift, first = work.first >> shift;
  const int unit = splits == 1 ? work.head : unsigned(work.head) / splits;
  const int split = work.head - unit * splits;
  const Range keys = Band(p, s).keys_of(Range{first, first + (Queries >> shift)});
  const TileRange tiles =
      TileRange::covering<Keys>(keys, alignment).template part<Keys>(split, splits);
  return {first < s.q.length, s, unit << shift, first, tiles, split};
}

}  // namespace fa::hopper
