#include "hopper/planner.h"

#include <algorithm>
#include <numeric>

#include "hopper/tiles.h"
#include "hopper/tiling.h"
#include "support/plan_forward.h"

namespace fa::hopper {
namespace {

// Finding a packed sequence takes the leader about as long as a short job runs. So such jobs hide
// their draw behind the job before, but for the last waves, which must stay balanced. Where the
// sequences are sorted, only the device knows which waves those are.
int draws_ahead_until(const ForwardCall& call, const Schedule& schedule) {
  const double longest = std::min<double>(call.longest_k, 4 * call.keys_seen());
  const bool pays = call.pass.queries.offsets && !schedule.end && longest <= 4400;
  return pays ? schedule.count - 4 * call.multiprocessors : 0;
}

// A tile of a bias has the rows of one head. Folding pays only for few queries, which lie in one
// block of a mask.
bool folds_under_mask(const ForwardCall& call) {
  return !call.has(kBias) && call.masks.folded_heads.value > 1 &&
         call.pass.queries.rows <= kMaskBlock;
}

QueryTiling forward_tiling(const ForwardCall& call, const Needs& needs, const Workload& load) {
  if (needs.role == Role::kMaskedForward && !folds_under_mask(call))
    return {find_kernel(needs), call.pass.group.value, 1, false};
  const auto kernel = [&](int queries) { return &find_kernel(needs.as(needs.role, queries)); };
  if (!call.has(kInvariance)) {
    const QueryTiling best = choose_tiling(call, load, {kernel(128), kernel(192)});
    return widens_ahead(call, *best.kernel) ? shorten_if_faster(call, load, best) : best;
  }
  // One tiling for every batch: that of a long prefill, with few enough chunks for decode.
  const int group = call.pass.group.value, heads = ceil_div(group, ceil_div(group, 64));
  return {*kernel(tall_tile_speed(needs.size, heads) > 1 ? 192 : 128), group, heads, false};
}

// Transposing FP8 V ahead costs a pass over it, which only enough queries for each key repay. A
// cache is left alone, as the copy would need room for all of its capacity.
void plan_transposition(const ForwardCall& call, Needs needs, ForwardParams& params,
                        MapShapes& maps, Plan& plan) {
  const Pass& p = call.pass;
  const int value_dim = needs.size;
  const int64_t readers =
      std::min<int64_t>(call.longest_q, int64_t{p.window.left} + p.window.right);
  const int64_t rows = call.slots(p.keys, kTransposedKeys) * value_dim;
  const bool cached = p.cache.page_table || p.cache.batch_index || p.cache.leftpad || p.keys.used;
  if (readers * p.group.value < 4096 || cached || rows > kMaxLength) return;
  needs.variant = 0;
  const Entry* kernel = try_kernel(needs.as(Role::kTranspose));
  if (!kernel) return;
  const int64_t head = rows * kTransposedKeys;
  params.transposed_v = {plan.arena.take<char>(p.kv_heads * head), 0, kTransposedKeys, head};
  params.key_alignment = kTransposedKeys;
  maps.out = {params.transposed_v, 1, p.kv_heads, kTransposedKeys, value_dim, 1};
  ForwardParams ahead = params;
  ahead.schedule = call.memory_order(p.keys, kTransposedKeys, p.kv_heads);
  plan.launches.push_back({*kernel, ahead.schedule.count, ahead, maps});
}

// Over an FP8 cache, TMA reads only the keys that are widened ahead. Each warp of the producer
// copies a quarter of their tile.
void plan_widened_maps(const ForwardCall& call, const Entry& kernel, ForwardParams& params,
                       MapShapes& maps, Plan& plan) {
  const Pass& p = call.pass;
  plan_widening(call, kernel, FA_FP16, params, plan);
  const WidenedKeys& copy = params.widened;
  maps.k = copy.k.data ? MapShape{copy.k, 2, p.kv_heads, p.head_dim, kernel.keys / 4, 1} : maps.q;
  maps.v = copy.v.data ? MapShape{copy.v, 2, p.kv_heads, p.value_dim, kernel.keys / 4, 1} : maps.q;
}

// TMA copies boxes of a page. They must be large enough to be fast, and no left pad may end inside.
int page_box(const Pass& p, const Entry& kernel) {
  const int box = std::gcd(p.keys.rows, kernel.keys & -kernel.keys);
  return box >= 8 && !p.cache.leftpad ? box : kGatheredPages;
}

}  // namespace

// The masked kernel gathers no pages. The portable one folds heads under a bias too.
bool masked_forward_pays(const ForwardCall& call, fa_family) {
  if (!call.has(kMasked) || (call.has(kPages) && call.pass.keys.rows % 8)) return false;
  const bool few = call.has(kBias) && call.longest_q < 64 && call.pass.group.value > 1;
  return call.attention.family == FA_HOPPER || call.has(kInvariance) || !few;
}

void plan_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const bool splits = may_split(call);
  const Workload load = workload_of(call, splits);
  const QueryTiling tiling = forward_tiling(call, needs, load);
  const Entry& kernel = *tiling.kernel;
  ForwardParams params{forward_params(call)};
  plan_append(call, params, plan);
  params.fold = tiling.fold;
  const bool one_reader = call.longest_q <= tiling.positions && tiling.fold.chunks.value == 1;
  if (one_reader && (p.keys.used || p.cache.page_table)) params.key_policy = streaming_policy(call);
  params.page_box = p.cache.page_table && !call.has(kFp8Cache) ? page_box(p, kernel) : 0;
  if (params.page_box > 0 && !call.has(kInvariance)) params.key_alignment = params.page_box;
  // Latent attention stages no output, so that map serves qv.
  MapShapes maps = tiling.maps(params.pass, needs.latent ? params.qv : p.out,
                               params.page_box > 0 ? params.page_box : kernel.keys);
  maps.bias = bias_map(call, kernel);
  if (kernel.element == FA_E4M3) plan_transposition(call, needs, params, maps, plan);

  // Equal jobs are dealt out in turn, which spares a short call the counter's launch. Over many
  // waves, SMs drift apart enough for drawing to pay.
  Schedule& order = params.schedule = tiling.schedule(call, p.queries, tiling.positions);
  const bool waves = order.count > call.multiprocessors;
  if (const int start = call.has(kInvariance) ? 0 : last_wave_start(call, load, tiling)) {
    order = tiling.schedule(call, {start}, tiling.positions);
    params.last_wave = {
        start, tiling.schedule(call, {p.queries.rows - start}, 2 * tiling.fold.position_step)};
  }
  order.draws_first = waves && draws_first(call);
  const bool drifts = needs.role == Role::kForward && order.count >= 32 * call.multiprocessors;
  if (splits || (waves && (call.uneven() || order.draws_first || drifts))) {
    order.counter = plan.arena.take<int>(1);
  }
  if (splits) {
    plan_splits(call, kernel, call.multiprocessors, params, plan);
  } else if (order.counter) {
    order.draws_ahead_until = draws_ahead_until(call, order);
    plan_zero_counter(order.counter, plan);
  }
  if (call.has(kFp8Cache)) plan_widened_maps(call, kernel, params, maps, plan);
  const int jobs = order.count + params.last_wave.schedule.count;
  plan.add_main({kernel, std::min(jobs, call.multiprocessors), params, maps});
  plan_merge(call, p.batch, params, plan);
}

}  // namespace fa::hopper
