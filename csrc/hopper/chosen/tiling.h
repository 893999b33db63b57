// What the planners for chosen keys share: the calls that their kernels suit, and their tiles.
#pragma once

#include "hopper/chosen/params.h"
#include "hopper/tiling.h"

namespace fa::hopper {

// One query's heads fill a tile, in as few chunks as can be.
inline QueryTiling one_query_tiling(const Call& call, const Entry& kernel) {
  const int group = call.pass.group.value;
  QueryTiling tiling(kernel, group, ceil_div(group, ceil_div(group, 64)), true);
  tiling.positions = 1;
  tiling.fold.positions = Divisor(1);
  tiling.fold.rows = tiling.fold.heads;
  return tiling;
}

// In the order of jobs.cuh.
inline Schedule chosen_schedule(const Call& call, const QueryTiling& tiling, int parts = 1) {
  const Pass& p = call.pass;
  Schedule order = call.schedule(p.queries, {tiling.positions, p.kv_heads, 1, true});
  order.count = checked_count(int64_t{order.count} * tiling.fold.chunks.value * parts);
  return order;
}

// The latent kernels gather one wide row for each key, and for each query anew. Where neighbouring
// queries see the same keys, that needs enough heads.
inline bool suits_latent_kernels(const Call& call) {
  const Pass& p = call.pass;
  const bool own_keys = call.has(kIndices) && call.indices.query_shift == 0;
  return p.value_dim > 256 && (call.has(kQv) || (call.k_is_v() && call.has(kIndices))) &&
         (own_keys || p.group.value >= 32);
}

// The kernels for blocks load a tile of keys for so many rows. A Hopper rival is a masked kernel,
// which may visit every key, but for 128 queries at a time and with no idle row.
inline bool suits_block_kernels(const Call& call, fa_family rival, int tile_rows) {
  const Indices& indices = call.indices;
  if (!call.has(kIndices) || 1 << indices.key_shift < kChosenKeys) return false;
  if (rival != FA_HOPPER) return true;
  const int64_t group = call.pass.group.value;
  const double rows = double(ceil_div(call.longest_q, 1 << indices.query_shift)) *
                      ceil_div(group << indices.query_shift, tile_rows) * tile_rows;
  const double speed = tile_rows > 64 ? 1 : 0.8;  // over the rival's; 64 rows wait for L2
  return rows * call.named_keys() / speed <=
         ceil_div(call.longest_q, 128) * 128. * group * call.keys_seen();
}

}  // namespace fa::hopper
