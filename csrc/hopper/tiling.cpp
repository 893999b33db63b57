#include "hopper/tiling.h"

#include <algorithm>
#include <cmath>

#include "hopper/tiles.h"

namespace fa::hopper {

MapShapes map_shapes(const Pass& p, int bytes, const Tensor& out, int heads, int box_positions,
                     int box_heads, int box_keys) {
  return {{p.q, bytes, heads, p.head_dim, box_positions, box_heads},
          {p.k, bytes, p.kv_heads, p.head_dim, box_keys, 1},
          {p.v, bytes, p.kv_heads, p.value_dim, box_keys, 1},
          {out, 2, heads, p.value_dim, box_positions, box_heads}};
}

MapShape bias_map(const Call& call, const Entry& kernel) {
  const Bias& bias = call.masks.bias;
  return {{bias.data, bias.batch_stride, bias.query_stride, bias.head_stride},
          element_bytes(bias.element),
          call.pass.heads,
          call.pass.cache.capacity,
          bias.query_stride ? kernel.queries : 1,
          1};
}

Workload workload_of(const Call& call, bool splits) {
  const Pass& p = call.pass;
  const double queries = call.typical_q();
  const double sequences = p.queries.offsets ? p.queries.rows / queries : p.batch;
  // Beside a prefill, the decodes are many and each has to read its keys.
  if (splits && p.queries.offsets) {
    const double mean = std::min<double>(double(p.queries.rows) / p.batch, call.longest_q);
    return {double(p.batch), std::min(mean, 16.), call.keys_seen(), true, true};
  }
  return {sequences, queries, call.keys_seen(), p.queries.offsets || p.queries.used, splits};
}

int last_wave_start(const Call& call, const Workload& load, const QueryTiling& tiling) {
  const Pass& p = call.pass;
  const bool sequential = tiling.warpgroups == 3 && tiling.kernel->head_dim == 128;
  const bool same_keys = p.batch == 1 || !(p.keys.used || p.keys.offsets);
  const bool unmasked = p.window.right == kMaxLength || load.keys >= 4 * load.queries;
  if (!sequential || load.ragged || load.splits || !same_keys || !unmasked || tiling.fold.head_step)
    return 0;
  const int64_t units = int64_t{p.batch} * tiling.units(p), blocks = call.multiprocessors;
  const int64_t waves = (units * ceil_div(p.queries.rows, tiling.positions) - 1) / blocks;
  const int64_t tall = waves * blocks / units, start = tall * tiling.positions;
  const int64_t rest = ceil_div(p.queries.rows - start, 2 * tiling.fold.position_step);
  return waves <= 8 && units * (tall + rest) <= (waves + 1) * blocks ? int(start) : 0;
}

// The time of a call, in that of one warpgroup on one key.
static double estimate(const Call& call, const Workload& load, const QueryTiling& tiling) {
  const Pass& p = call.pass;
  const Entry& kernel = *tiling.kernel;
  const int warpgroups = tiling.warpgroups, positions = tiling.positions;
  const double tiles = load.ragged ? std::max(load.queries / positions + 0.5, 1.)
                                   : std::ceil(load.queries / positions);
  double waves = load.sequences * tiling.units(p) * tiles / call.multiprocessors;
  if (last_wave_start(call, load, tiling)) {
    waves = std::ceil(waves) - 0.25;
  } else if (!load.splits) {
    waves = call.uneven() ? std::max(waves + 0.25, 1.) : std::ceil(waves);
  }
  // A job reads every key that any of its queries sees, and starting it costs about a tile.
  // The sequential order hides part of that.
  const int edges = (p.window.left < kMaxLength) + (p.window.right < kMaxLength);
  const double start = (warpgroups == 3 && kernel.head_dim == 128 ? 0.6 : 1) * kernel.keys;
  const double keys = load.keys + edges * positions / 2. + start;
  const double speed = warpgroups == 3 ? tall_tile_speed(kernel.head_dim, tiling.fold.heads) : 1;
  return waves * keys * warpgroups / speed;
}

QueryTiling choose_tiling(const Call& call, const Workload& load,
                          std::initializer_list<const Entry*> kernels) {
  const int group = call.pass.group.value;
  QueryTiling best(**kernels.begin(), group, 1, false);
  double least = INFINITY;
  for (const Entry* kernel : kernels) {
    for (int heads = std::min(group, 64); heads > 0; --heads) {
      if (ceil_div(group, ceil_div(group, heads)) != heads) continue;  // as many chunks as fewer
      for (const bool across : {false, true}) {
        if (across && group <= 64) continue;
        const QueryTiling tiling(*kernel, group, heads, across);
        if (const double time = estimate(call, load, tiling); time < least) {
          best = tiling, least = time;
        }
      }
    }
  }
  return best;
}

QueryTiling shorten_if_faster(const Call& call, const Workload& load, const QueryTiling& tiling) {
  constexpr double kSpeed = 0.95;  // beside a kernel that is made for two warpgroups
  if (tiling.warpgroups < 3 || tiling.fold.head_step || load.splits) return tiling;
  const QueryTiling shorter = tiling.with_two_warpgroups();
  return estimate(call, load, shorter) < kSpeed * estimate(call, load, tiling) ? shorter : tiling;
}

}  // namespace fa::hopper
