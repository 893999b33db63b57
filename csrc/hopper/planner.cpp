#include "hopper/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "hopper/tiles.h"
#include "host/backward.h"
#include "host/forward.h"
#include "host/validate.h"
#include "portable/planner.h"

namespace fa::hopper {
namespace {

// This family's modified kernels apply only a softcap.
Needs needs_of(const Call& call) {
  Needs needs = call.needs;
  needs.modified = call.attention.softcap > 0;
  needs.biased = call.attention.alibi_slopes || call.attention.dropout > 0;
  return needs;
}

Refusal check_scores(const Call& call, Role role) {
  const Needs needs = needs_of(call);
  // The kernels take the row maximum before they scale, and divide ALiBi's slopes by the scale.
  if (float(call.attention.scale) <= (needs.biased ? 1e-9f : 0)) return "need a positive scale";
  if (needs.biased && !try_kernel(role, needs)) {
    return "have ALiBi and dropout only in 16 bits, up to head size 128 and without a softcap";
  }
  // Dropout starts on an even key, which may lie in a freed page.
  if (call.attention.dropout > 0 && call.problem.cache.page_table) {
    return "have no dropout in a paged cache";
  }
  if (call.attention.family == FA_AUTO && !is_targeted(role, needs)) return "are not in this build";
  return nullptr;
}

// A block that starts late, as under NCCL, should find no work left. But every draw delays the
// start by a microsecond, which only a long call can spare.
bool draws_first(const Call& call) { return call.operations() > 150e9; }

// Finding a packed sequence takes the leader about as long as a short job runs. So such jobs hide
// their draw behind the job before, but for the last waves, which must stay balanced.
int draws_ahead_until(const ForwardCall& call, const Schedule& schedule) {
  const double longest = std::min<double>(call.longest_k, 4 * call.keys_seen());
  const bool pays = call.problem.queries.offsets && longest <= 4400;
  return pays ? schedule.count - 4 * call.multiprocessors : 0;
}

// The map of Q, or of a tensor of its shape, spans one GQA group if a tile folds heads in.
MapShapes map_shapes(const Problem& p, int bytes, const Tensor& out, int heads, int box_positions,
                     int box_heads, int box_keys) {
  return {{p.q, bytes, heads, p.head_dim, box_positions, box_heads},
          {p.k, bytes, p.kv_heads, p.head_dim, box_keys, 1},
          {p.v, bytes, p.kv_heads, p.value_dim, box_keys, 1},
          {out, 2, heads, p.value_dim, box_positions, box_heads}};
}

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

  int units(const Problem& p) const { return p.kv_heads * fold.chunks.value; }

  Schedule schedule(const Call& call, const Axis& axis, int tile) const {
    return call.schedule(axis, {tile, units(call.problem), 1, true});
  }

  MapShapes maps(const Problem& p, const Tensor& out, int box_keys) const {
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

Workload workload_of(const Call& call, bool splits) {
  const Problem& p = call.problem;
  const double queries = call.typical_q();
  const double sequences = p.queries.offsets ? p.queries.rows / queries : p.batch;
  // Beside a prefill, the decodes are many and each has to read its keys.
  if (splits && p.queries.offsets) {
    const double mean = std::min<double>(double(p.queries.rows) / p.batch, call.longest_q);
    return {double(p.batch), std::min(mean, 16.), call.keys_seen(), true, true};
  }
  return {sequences, queries, call.keys_seen(), p.queries.offsets || p.queries.used, splits};
}

// In the sequential order, a job may leave one of three warpgroups idle and end sooner. Where equal
// jobs would fill at most two thirds of the last wave, that wave gets such jobs. Returns the
// position from which they start, or 0.
int last_wave_start(const Call& call, const Workload& load, const QueryTiling& tiling) {
  const Problem& p = call.problem;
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
double estimate(const Call& call, const Workload& load, const QueryTiling& tiling) {
  const Problem& p = call.problem;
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
  const int group = call.problem.group.value;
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

QueryTiling forward_tiling(const ForwardCall& call, const Workload& load) {
  const auto kernel = [&](int queries) {
    Needs needs = needs_of(call);
    needs.queries = queries;
    return &find_kernel(Role::kHopperForward, needs);
  };
  if (!call.invariant()) return choose_tiling(call, load, {kernel(128), kernel(192)});
  // One tiling for every batch: that of a long prefill, with few enough chunks for decode.
  const int group = call.problem.group.value, heads = ceil_div(group, ceil_div(group, 64));
  return {*kernel(tall_tile_speed(call.needs.dim_class, heads) > 1 ? 192 : 128), group, heads,
          false};
}

// Transposing FP8 V ahead costs a pass over it, which only enough queries for each key repay. A
// cache is left alone, as the copy would need room for all of its capacity.
void plan_transposition(const ForwardCall& call, int value_dim, ForwardParams& params,
                        MapShapes& maps, Plan& plan) {
  const Problem& p = call.problem;
  const int64_t readers =
      std::min<int64_t>(call.longest_q, int64_t{p.window.left} + p.window.right);
  const int64_t rows = call.slots(p.keys, kTransposedKeys) * value_dim;
  const bool cached = p.cache.page_table || p.cache.batch_index || p.cache.leftpad || p.keys.used;
  // It moves the first key of a window's tiles, and with that the last bits of the result.
  const bool changes_bits = call.invariant() && (p.window.left < kMaxLength || p.window.chunked);
  if (readers * p.group.value < 4096 || cached || changes_bits || rows > kMaxLength) return;
  Needs plain = call.needs;
  plain.modified = false;
  const Entry* kernel = try_kernel(Role::kHopperTranspose, plain);
  if (!kernel) return;
  const int64_t head = rows * kTransposedKeys;
  params.transposed_v = {plan.arena.take<char>(p.kv_heads * head), 0, kTransposedKeys, head};
  params.key_alignment = kTransposedKeys;
  maps.out = {params.transposed_v, 1, p.kv_heads, kTransposedKeys, value_dim, 1};
  ForwardParams ahead = params;
  ahead.schedule = call.memory_order(p.keys, kTransposedKeys, p.kv_heads);
  plan.launches.push_back({kernel, ahead.schedule.count, ahead, maps});
}

// Under a mask, a whole GQA group's Q, dO and dQ would not stay in L2 between the key tiles that
// use them. So the fused kernel then takes one head at a time.
bool fused_splits_groups(const BackwardCall& call) {
  return call.problem.group.value > 1 && call.uneven();
}

// Fusing saves two products in seven, but must zero and convert an fp32 dQ, and with split groups
// dK and dV too: a cost for each query, which only enough keys repay. Ragged lengths also waste
// more of a second kernel's tiles.
bool fusing_pays(const BackwardCall& call) {
  const int per_dim = fused_splits_groups(call) ? 16 : call.problem.queries.offsets ? 3 : 6;
  return call.keys_seen() >= call.needs.dim_class * per_dim;
}

// A sweeper needs a dense call, and several waves so that its work can hide behind them.
Sweep plan_sweep(const BackwardCall& call, const Entry& kernel, int members, Plan& plan) {
  const Problem& p = call.problem;
  const int jobs = ceil_div(p.keys.rows, kernel.keys), blocks = call.multiprocessors;
  const int granules = ceil_div(p.queries.rows, kSumGranule);
  const int64_t heads = int64_t{p.batch} * p.heads, units = heads / members;
  const bool dense =
      !(p.queries.offsets || p.queries.used || p.keys.offsets || p.keys.used || p.cache.leftpad);
  if (!dense || units * jobs < 4 * blocks || heads * granules > kMaxLength) return {};
  const int count = checked_count(1 + 2 * units + blocks);
  int* counters = plan.arena.take<int>(count);
  return {.next_slice = counters,
          .zeroed = counters + 1,
          .finished = counters + 1 + units,
          .converted = counters + 1 + 2 * units,
          .counters = count,
          .prepared_units = ceil_div(blocks, jobs) + 1,
          .jobs = jobs,
          .heads = Divisor(p.heads),
          .members = Divisor(members),
          .granules = Divisor(granules),
          .slices = Divisor(ceil_div(granules, kSliceGranules)),
          .blocks = Divisor(blocks)};
}

// TMA copies boxes of a page. They must be large enough to be fast, and no left pad may end inside.
int page_box(const Problem& p, const Entry& kernel) {
  const int box = std::gcd(p.keys.rows, kernel.keys & -kernel.keys);
  return box >= 8 && !p.cache.leftpad ? box : kGatheredPages;
}

}  // namespace

Refusal check_device(const Device& device) {
  return device.sm == 90 ? nullptr : "need a GPU of compute capability 9.0";
}

Refusal plan_forward(const ForwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  if (const Refusal refusal = check_scores(call, Role::kHopperForward)) return refusal;
  if (decodes(call, 16)) return "leave a few queries to the decode kernel";
  if (call.attention.family == FA_AUTO && portable::short_forward_pays(call)) {
    return "leave short sequences to smaller tiles";
  }

  const bool splits = may_split(call);
  const Workload load = workload_of(call, splits);
  const QueryTiling tiling = forward_tiling(call, load);
  const Entry& kernel = *tiling.kernel;
  ForwardParams params = forward_params(call);
  plan_append(call, params, plan);
  params.fold = tiling.fold;
  const bool one_reader = call.longest_q <= tiling.positions && tiling.fold.chunks.value == 1;
  if (one_reader && (p.keys.used || p.cache.page_table)) params.key_policy = streaming_policy(call);
  params.page_box = p.cache.page_table ? page_box(p, kernel) : 0;
  params.key_alignment = params.page_box > 0 ? params.page_box : call.attention.dropout > 0 ? 2 : 1;
  MapShapes maps =
      tiling.maps(params.problem, p.out, params.page_box > 0 ? params.page_box : kernel.keys);
  if (kernel.element == FA_E4M3) plan_transposition(call, kernel.value_dim, params, maps, plan);

  // Equal jobs are dealt out in turn, which spares a short call the counter's launch.
  Schedule& order = params.schedule = tiling.schedule(call, p.queries, tiling.positions);
  const bool waves = order.count > call.multiprocessors;
  if (const int start = call.invariant() ? 0 : last_wave_start(call, load, tiling)) {
    order = tiling.schedule(call, {start}, tiling.positions);
    params.last_wave = {
        start, tiling.schedule(call, {p.queries.rows - start}, 2 * tiling.fold.position_step)};
  }
  order.draws_first = waves && draws_first(call);
  if (splits || (waves && (call.uneven() || order.draws_first))) {
    order.counter = plan.arena.take<int>(1);
  }
  if (splits) {
    plan_splits(call, kernel, call.multiprocessors, params, plan);
  } else if (order.counter) {
    order.draws_ahead_until = draws_ahead_until(call, order);
    // This one must not start early: the attention kernel reads its inputs without waiting for it.
    plan.launches.push_back({&support_kernel(Role::kZeroCounter), 1, order.counter, {}, false});
  }
  const int jobs = order.count + params.last_wave.schedule.count;
  plan.add_main({&kernel, std::min(jobs, call.multiprocessors), params, maps});
  plan_merge(call, params, plan);
  return nullptr;
}

Refusal plan_backward(const BackwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  if (const Refusal refusal = check_scores(call, Role::kHopperBackwardKeys)) return refusal;
  if (call.attention.family == FA_AUTO && portable::short_backward_pays(call)) {
    return "leave short sequences to smaller tiles";
  }

  const Needs needs = needs_of(call);
  const Entry* fused = !call.given.deterministic && fusing_pays(call)
                           ? try_kernel(Role::kHopperBackwardFused, needs)
                           : nullptr;
  const Entry& keys = fused ? *fused : find_kernel(Role::kHopperBackwardKeys, needs);
  const int parts = fused && fused_splits_groups(call) ? p.group.value : group_parts(call, keys);
  BackwardParams params = backward_params(call);
  if (fused) params.scratch.sweep = plan_sweep(call, keys, p.group.value / parts, plan);
  plan_preparation(call, keys, {fused != nullptr, parts, true}, params, plan);

  int* counter = params.scratch.counters;
  const auto launch = [&](const Entry& kernel, const Schedule& order, const MapShapes& maps) {
    params.schedule = order;
    params.schedule.draws_first = draws_first(call);
    if (call.uneven() || params.schedule.draws_first) params.schedule.counter = counter++;
    return Launch{&kernel, std::min(order.count, call.multiprocessors), params, maps};
  };
  plan.add_main(launch(keys, call.schedule(p.keys, {keys.keys, p.heads / params.members}),
                       map_shapes(p, 2, params.dout, p.heads, keys.queries, 1, keys.keys)));
  if (!fused) {
    const Entry& kernel = find_kernel(Role::kHopperBackwardQueries, needs);
    const QueryTiling tiling = choose_tiling(call, workload_of(call, false), {&kernel});
    params.fold = tiling.fold;
    plan.launches.push_back(launch(kernel, tiling.schedule(call, p.queries, tiling.positions),
                                   tiling.maps(p, params.dout, kernel.keys)));
  }
  plan_conversions(call, params, plan);
  return nullptr;
}

}  // namespace fa::hopper
