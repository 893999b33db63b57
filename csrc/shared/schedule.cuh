// From a work index to a sequence, a head and a tile.
//
// Heads go one after another, so that the blocks in flight share their streamed data in L2. Under
// a mask tiles differ in length, and a long one that starts last would leave the GPU idle; so the
// last few heads go together, longest tile first.
#pragma once

#include "shared/sequence.cuh"

namespace fa {

struct Work {
  int sequence, head;
  int first;  // row of the tile; with folded heads, there are `fold` rows to a position
  bool exists;
};

// The sequence that owns a slot of a packed axis, by a 32-way search. The whole warp must call.
template <class FirstSlot>
FA_DEVICE int owner_of_slot(int slot, int batch, FirstSlot first_slot_of) {
  int low = -1;
  for (int candidates = batch + 2; candidates > 1;) {
    const int step = ceil_div(candidates, 32), probe = low + lane() * step;
    const bool reached = lane() * step < candidates && first_slot_of(probe) <= slot;
    const int skipped = (31 - __clz(__ballot_sync(kAllLanes, reached) | 1)) * step;
    low += skipped;
    candidates = min(step, candidates - skipped);
  }
  return low;
}

template <int TileRows>
FA_DEVICE Work find_work(const Schedule& schedule, const Axis& axis, int batch, int index) {
  const int fold = schedule.fold.value;
  int sequence = 0, heads = schedule.heads.value, rows = axis.rows;
  if (axis.offsets) {
    const auto first_slot_of = [&](int s) {
      return first_slot(packed_start(axis, s, batch) * fold, s, TileRows);
    };
    sequence = owner_of_slot(schedule.heads.divide(index), batch, first_slot_of);
    index -= first_slot_of(sequence) * heads;
    rows = room(axis, sequence, batch).length;
  } else {
    heads *= batch;
  }
  const unsigned tiles = ceil_div(rows * fold, TileRows);
  if (unsigned(index) >= tiles * heads) return {};

  const unsigned tail = min(unsigned(heads), schedule.tail_tiles / tiles), body = heads - tail;
  const bool in_tail = index >= body * tiles;
  const unsigned n = in_tail ? index - body * tiles : index, d = in_tail ? tail : tiles;
  const int major = n / d, minor = n - major * d;
  int head = in_tail ? body + minor : major, tile = in_tail ? major : minor;
  if (schedule.reverse) tile = tiles - 1 - tile;
  if (!axis.offsets) {
    sequence = schedule.heads.divide(head);
    head -= sequence * schedule.heads.value;
  }
  return {sequence, head, tile * TileRows, true};
}

}  // namespace fa
