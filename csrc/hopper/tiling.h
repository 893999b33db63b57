// What the Hopper planners share: how a kernel tiles the queries, and its tensor maps.
#pragma once

#include <initializer_list>

#include "hopper/params.h"
#include "plan/plan.h"

namespace fa::hopper {

// A block that starts late, as under NCCL, should find no work left. But every draw delays the
// start by a microsecond, which only a long call can spare.
inline bool draws_first(const Call& call) { return call.operations() > 150e9; }

// The map of Q, or of a tensor of its shape, spans one GQA group if a tile folds heads in.
MapShapes map_shapes(const Pass& p, int bytes, const Tensor& out, int heads, int box_positions,
                     int box_heads, int box_keys);

MapShape bias_map(const Call& call, const Entry& kernel);

// A kernel with tiles of queries, and how it folds each GQA group into them.
struct QueryTiling {
  // With `across`, the warpgroups take further heads instead of further positions.
  QueryTiling(const Entry& entry, int group, int heads, bool across)
      : kernel(&entry), warpgroups(entry.queries / 64) {
    const int chunk = across ? warpgroups * heads : heads;
    fold = {heads,
            Divisor(64 / heads),
            64 / heads * heads,
            across ? 0 : 64 / heads,
            across ? heads : 0,
            chunk,
            Divisor(ceil_div(group, chunk))};
    positions = 64 / heads * (across ? 1 : warpgroups);
  }

  const Entry* kernel;
  int warpgroups, positions;
  Fold fold;

  // In the sequential order, a third warpgroup may stay idle.
  QueryTiling with_two_warpgroups() const {
    QueryTiling shorter = *this;
    shorter.warpgroups = 2, shorter.positions = 2 * fold.position_step;
    return shorter;
  }

  int units(const Pass& p) const { return p.kv_heads * fold.chunks.value; }

  Schedule schedule(const Call& call, const Axis& axis, int tile) const {
    return call.schedule(axis, {tile, units(call.pass), 1, true});
  }

  MapShapes maps(const Pass& p, const Tensor& out, int box_keys) const {
    return map_shapes(p, element_bytes(kernel->element), out, p.group.value, fold.positions.value,
                      fold.heads, box_keys);
  }
};

// What the choice of a tiling rests on.
struct Workload {
  double sequences, queries, keys;  // the last two are typical
  bool ragged;                      // the lengths of the queries differ
  bool splits;                      // so few jobs do not leave SMs idle
};

Workload workload_of(const Call& call, bool splits);

// In the sequential order, a job may leave one of three warpgroups idle and end sooner. Where equal
// jobs would fill at most two thirds of the last wave, that wave gets such jobs. Returns the
// position from which they start, or 0.
int last_wave_start(const Call& call, const Workload& load, const QueryTiling& tiling);

// The kernel and the fold with the least estimated time.
QueryTiling choose_tiling(const Call& call, const Workload& load,
                          std::initializer_list<const Entry*> kernels);

// For a kernel in the sequential order that has only a tall tile.
QueryTiling shorten_if_faster(const Call& call, const Workload& load, const QueryTiling& tiling);

}  // namespace fa::hopper
