// The steps of the kernels for blocks, whose entries name whole tiles. TMA copies those as they
// lie.
//
// A walk looks at 32 steps in a round, one in each lane: rounds(visit) calls visit with the first
// row of the lane's tile, or with kNoKey for a step that is left out. The whole warp must call.
// rounds_in_order(visit) has the same steps, in the order in which they should run.
#pragma once

#include "hopper/chosen/jobs.cuh"
#include "hopper/frame/wgmma.cuh"

namespace fa::hopper {

template <class Walk>
FA_DEVICE int count_steps(const Walk& walk) {
  int steps = 0;
  walk.rounds([&](int first) { steps += __popc(__ballot_sync(kAllLanes, first != kNoKey)); });
  return steps;
}

// Calls visit(first row) in the whole warp.
template <class Walk, class Visit>
FA_DEVICE void each_step(const Walk& walk, Visit visit) {
  walk.rounds_in_order([&](int first) {
    FA_ROLLED for (unsigned left = __ballot_sync(kAllLanes, first != kNoKey); left;
                   left &= left - 1) {
      visit(__shfl_sync(kAllLanes, first, __ffs(left) - 1));
    }
  });
}

// The first rows of the tiles that meet a range.
FA_DEVICE Range tile_starts(Range rows) {
  return {rows.begin & -kChosenKeys, rows.size() ? rows.end : 0};
}

// The tiles of keys that a job's queries chose. The parts of a row take its steps in turn, so that
// padding at its end shortens them alike.
class ChosenWalk {
 public:
  FA_DEVICE ChosenWalk(const Pass& p, const Indices& indices, const Job& job)
      : job_(job),
        row_(entries_of(p, indices, job)),
        starts_(tile_starts(keys_in_band(p, job))),
        first_slot_((job.part.index + lane() * job.part.count) * kChosenKeys),
        round_slots_(32 * job.part.count * kChosenKeys) {}

  template <class Visit>
  FA_DEVICE void rounds(Visit visit) const {
    FA_ROLLED for (int passed = 0; passed < row_.slots(); passed += round_slots_) {
      const int slot = first_slot_ + passed;
      visit(row_.key(row_.entry_of_slot(slot), slot, starts_));
    }
  }

  // L2 does not hold the keys of all the jobs in flight. So those go through the keys together, in
  // up to 16 stretches, with about two steps or more in each. A pass over the row finds a stretch.
  template <class Visit>
  FA_DEVICE void rounds_in_order(Visit visit) const {
    const int stretches = clamp(30 - __clz(job_.tiles.count), 0, 4);  // these two are logarithms
    const int width = max(32 - __clz(job_.sequence.k.length - 1) - stretches, 6);
    FA_ROLLED for (int stretch = starts_.begin >> width; stretch << width < starts_.end;
                   ++stretch) {
      rounds([&](int first) { visit(first >> width == stretch ? first : kNoKey); });
    }
  }

 private:
  const Job& job_;
  const IndexRow row_;
  const Range starts_;
  const int first_slot_, round_slots_;
};

// What may go with each stage's tile: its first row, and a float for each of its rows.
struct Beside {
  int* firsts;
  float (*floats)[kChosenKeys];
  const float* floats_from;
};

// Fills a ring's next tile from `first` rows past a place. One warp issues all of a team's loads
// and could become the limit, so it finds that place once for each job.
template <class T, class AnyTile, int Stages>
FA_DEVICE void load_step(Producer<Stages>& ring, AnyTile (&tiles)[Stages], const TensorMap& map,
                         const Place& origin, int first, Beside beside = {}) {
  constexpr int kFloatBytes = sizeof *beside.floats;
  const int stage = ring.wait();
  if (beside.firsts && lane() == 0) beside.firsts[stage] = first;
  uint64_t& barrier = ring.expect(sizeof(AnyTile) + (beside.floats ? kFloatBytes : 0));
  if (lane() != 0) return;
  copy_boxes<T>(tiles[stage], 0, barrier, map, origin.further(first));
  if (beside.floats) {
    cute::SM90_BULK_COPY_G2S::copy(beside.floats_from, &barrier, beside.floats[stage], kFloatBytes);
  }
}

// For an operand that a loop keeps in registers. If no step changed it, ptxas would load it once,
// and yet give its registers to the next product of that shape. So each step flips no bit in it.
template <int Steps>
FA_DEVICE Operand<Steps>& renewed(Operand<Steps>& kept, int steps_left) {
  const int zero = opaque(steps_left) >> 31;
  FA_UNROLL for (auto& step : kept.x) step[0] ^= zero;
  return kept;
}

// A block has several teams of consumers, and each has a leader that draws jobs of its own. Without
// a counter there is at most one job for each.
template <class Plan, class Serve>
FA_DEVICE void lead_team(JobQueue& queue, const Schedule& schedule, int team, Plan plan,
                         Serve serve) {
  lead_jobs<false>(
      queue, schedule, [&] { return schedule.counter ? schedule.count : int(gridDim.x); },
      [&](int index) { return plan(schedule.counter ? index : index + team * gridDim.x); }, serve);
}

}  // namespace fa::hopper
