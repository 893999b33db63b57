// The frame of every Hopper kernel: persistent blocks with warp specialisation. The first warpgroup
// is the producer. Its warp 0, the leader, draws the jobs, and each of its warps loads one tensor,
// so that no load waits behind another. The other warpgroups are consumers. They compute, with the
// registers that the producer gives up.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "hopper/frame/tma.cuh"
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
  int end, heads;  // of a tile of queries: where its positions end, and the heads left in its group
  Part part;
  int lowest_key;     // that its queries see; a page before that may be freed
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
// draws the next index afterwards, as a job that is claimed early cannot go to an idler SM. Only
// among many short jobs does it draw ahead, since there the leader is the limit. The kernel
// before this one may be what zeroes the counter, unless CounterIsZeroed says otherwise.
template <bool MayDrawAhead = true, bool CounterIsZeroed = false, class Count, class Plan,
          class Serve>
FA_DEVICE void lead_jobs(JobQueue& queue, const Schedule& schedule, Count count, Plan plan,
                         Serve serve) {
  Producer ring(queue.pipeline);
  const auto announce = [&](const Job& job) -> const Job& {
    Job& slot = queue.jobs[ring.wait()];
    if (lane() == 0) slot = job;
    ring.commit();
    return slot;
  };
  const auto start_draw = [&] {
    if (!CounterIsZeroed) pdl_wait();
    return lane() == 0 ? atomicAdd(schedule.counter, 1) : 0;
  };
  int index = schedule.draws_first ? uniform(start_draw()) : blockIdx.x;
  while (index < count() && !is_past_end(schedule, index)) {
    const bool ahead = MayDrawAhead && index >= gridDim.x && index < schedule.draws_ahead_until;
    int next = ahead ? start_draw() : index;
    if (const Job job = plan(index); job.exists) serve(announce(job));
    if (schedule.counter && !ahead) next = start_draw();
    index = (schedule.counter ? uniform(next) : index) + (schedule.draws_first ? 0 : gridDim.x);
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

// In place of a member that a variant lacks.
struct Absent {
  template <class... Anything>
  FA_DEVICE explicit Absent(Anything&...) {}
};

// Runs load(warp) in the first warpgroup and compute(index) in the Warpgroups after it.
template <int Warpgroups, int LoadRegisters = Warpgroups == 2 ? 24 : 32, class Load, class Compute>
FA_DEVICE void specialise(Load load, Compute compute) {
  // Each thread starts with an equal share of the SM's registers, which come in eights.
  constexpr int kAll = 512 / (Warpgroups + 1) / 8 * 8 * (Warpgroups + 1);
  __syncthreads();
  if (const int own = warp(); own < 4) {
    cutlass::arch::warpgroup_reg_dealloc<LoadRegisters>();
    load(own);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(kAll - LoadRegisters) / Warpgroups>();
    compute(own / 4 - 1);
  }
}

// Read anew each time, so that nothing derived from it is kept in a register.
FA_DEVICE unsigned thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The row of a warpgroup's 64 that is this thread's `r`th.
FA_DEVICE int warpgroup_row(int r) {
  const unsigned thread = thread_index();
  return thread / 32 % 4 * 16 + thread % 32 / 4 + 8 * r;
}

// A job's queries, with the heads of a GQA group folded in. Fewer positions waste less on ragged
// ends, and more heads share each load of K and V.
struct QueryTile {
  const Job& job;
  const Pass& p;
  const Fold& fold;

  // A warpgroup that the job does not use gets no position of the sequence.
  FA_DEVICE int first_of(int warpgroup) const {
    const int first = job.first + warpgroup * fold.position_step;
    return first < job.end ? first : job.sequence.q.length;
  }

  FA_DEVICE Place place(const Tensor& tensor, int warpgroup) const {
    const int member = p.group.value - job.heads;
    return {tensor, job.sequence.q, first_of(warpgroup), member + warpgroup * fold.head_step,
            job.head - member};
  }

  // Idle rows keep a real position and head, so that they are masked like their neighbours. With
  // HidesIdle they lie past every sequence instead, so that nothing is written for them.
  template <bool HidesIdle = false>
  FA_DEVICE void own_rows(QueryRow (&rows)[2], int warpgroup) const {
    const int first = warpgroup_row(0), skipped = warpgroup * fold.head_step;
    const int heads = min(fold.heads, job.heads - skipped);
    const int start = opaque(first_of(warpgroup));  // or nvcc 12.9 spills in the tall tile at 64
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const int row = first + 8 * r, member = fold.positions.divide(row);
      const int position = start + row - member * fold.positions.value;
      rows[r] = {HidesIdle && member >= heads ? kMaxLength : position,
                 job.head + skipped + min(member, heads - 1)};
    }
  }
};

// TMA never writes idle rows, so the whole block zeroes them once.
template <class Tiles>
FA_DEVICE void zero_idle_rows(Tiles& tiles, const Fold& fold) {
  if (fold.rows == 64) return;
  FA_ROLLED for (int i = threadIdx.x; i < sizeof tiles / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(&tiles)[i] = {};
  }
  fence_async_proxy();
}

// Loads each job's rows of Q or dO, into a pipeline for each warpgroup.
template <class T, class AnyTile, int Warpgroups, int Stages>
FA_DEVICE auto query_loader(const Pass& p, const Fold& fold, Mapped from,
                            AnyTile (&tiles)[Warpgroups][Stages],
                            Pipeline<Stages> (&pipeline)[Warpgroups]) {
  return [&, from, loaded = 0](const Job& job) mutable {
    if (job.tiles.count == 0) return;
    FA_ROLLED for (int warpgroup = 0; warpgroup < Warpgroups; ++warpgroup) {
      Producer ring(pipeline[warpgroup], loaded);
      load<T>(ring, tiles[warpgroup], from.map,
              QueryTile{job, p, fold}.place(from.tensor, warpgroup), fold.rows);
    }
    loaded = uniform(loaded + 1);
  };
}

template <int Keys, int Lead = 0, bool Cached = true>
FA_DEVICE Job plan_query_job(const Pass& p, const Schedule& schedule, const Fold& fold,
                             const Work& work, int alignment) {
  if (!work.exists) return {};
  const Sequence s = find_sequence<Cached>(p, work.sequence);
  const int kv_head = fold.chunks.divide(work.head),
            chunk = work.head - kv_head * fold.chunks.value;
  const Range keys = Band(p, s).keys_of(Range{work.first, work.first + schedule.tile.value});
  return {work.first < s.q.length,
          s,
          kv_head * p.group.value + chunk * fold.chunk_heads,
          work.first,
          TileRange::covering<Keys, Lead>(keys, alignment)
              .template part<Keys>(work.part.index, work.part.count),
          work.first + schedule.tile.value,
          p.group.value - chunk * fold.chunk_heads,
          work.part,
          keys.begin};
}

}  // namespace fa::hopper
