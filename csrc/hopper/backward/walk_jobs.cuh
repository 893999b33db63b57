// The jobs of the backward kernels whose producer walks a mask.
#pragma once

#include "hopper/frame/walk.cuh"
#include "shared/query_parts.cuh"

namespace fa::hopper {

template <class C>
FA_DEVICE Steps<C> steps_of(const BackwardParams& params, const Job& job) {
  return {params.pass, params.masks.blocks, job, C::kOwnsKeys ? params.members : 1};
}

// Its count of tiles is that of all steps.
template <class C>
FA_DEVICE Job plan_walk_job(const BackwardParams& params, int index) {
  const Pass& p = params.pass;
  const Work work = find_work(params.schedule, C::kOwnsKeys ? p.keys : p.queries, p.batch, index);
  if (!work.exists) return {};
  const Sequence s = find_sequence<kNoCache>(p, work.sequence);
  Job job{work.first < (C::kOwnsKeys ? s.k : s.q).length, s, work.head, work.first};
  if constexpr (C::kOwnsKeys) {
    const StreamedQueries<C::kStreamed> queries(params, work, s, C::kOwned);
    job.exists &= !queries.idle;
    job.head = queries.first_head;
    job.tiles.begin = queries.positions.begin, job.end = queries.positions.end;
  }
  if (job.exists) job.tiles.count = steps_of<C>(params, job).count();
  return job;
}

}  // namespace fa::hopper
