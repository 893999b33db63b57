// Where tiles of keys are too few to fill the GPU, several jobs share one. Each takes some heads of
// the GQA group and some of the queries, and they add up dK and dV in fp32.
#pragma once

#include "shared/mask.cuh"
#include "shared/schedule.cuh"

namespace fa {

// What streams past one job's keys. The schedule's units run through the heads once for each part
// of the queries. A part is whole tiles of Queries.
template <int Queries>
struct StreamedQueries {
  int first_head;
  Range positions;
  bool idle = false;  // there are none, and the job's dK and dV are zeros already

  FA_DEVICE StreamedQueries(const BackwardParams& params, const Work& work, const Sequence& s,
                            int keys)
      : first_head(work.head * params.members),
        positions(Band(params.pass, s).queries_of(Range{work.first, work.first + keys})) {
    const unsigned heads = params.pass.heads, all = params.schedule.heads.value * params.members;
    if (all == heads) return;
    const int part = first_head / heads;
    const int each = Queries * ceil_div(ceil_div(unsigned(s.q.length), Queries), all / heads);
    first_head -= part * heads;
    positions = {max(positions.begin, part * each), min(positions.end, (part + 1) * each)};
    idle = positions.size() == 0;
  }
};

}  // namespace fa
