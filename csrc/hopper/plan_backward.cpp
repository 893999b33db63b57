#include <algorithm>

#include "hopper/planner.h"
#include "hopper/tiling.h"
#include "support/mask_plans.h"
#include "support/plan_backward.h"

namespace fa::hopper {
namespace {

bool is_masked(const BackwardCall& call) { return call.masks.blocks.by_key.data; }

// A mask that differs among queries may hide nearly all, as that of short documents does.
bool may_be_sparse(const BackwardCall& call) { return call.masks.blocks.by_query.block_stride; }

// Among uneven jobs, a whole GQA group's Q, dO and dQ would not stay in L2 between the key tiles
// that use them. So the fused kernel then takes one head at a time.
bool fused_splits_groups(const BackwardCall& call) {
  const bool stays = is_masked(call) && call.longest_q < 2048;
  return call.pass.group.value > 1 && call.uneven() && !stays;
}

// Fusing saves two products in seven, but must zero and convert an fp32 dQ, and with split groups
// dK and dV too: a cost for each query, which only enough keys repay. Ragged lengths also waste
// more of a second kernel's tiles, and a mask makes it slower.
bool fusing_pays(const BackwardCall& call, int size) {
  if (fused_splits_groups(call)) return !may_be_sparse(call) && call.keys_seen() >= size * 16;
  const int per_dim = call.pass.queries.offsets                 ? 3
                      : is_masked(call) && !may_be_sparse(call) ? 4
                                                                : 6;
  return call.keys_seen() >= size * per_dim;
}

// A sweeper needs a dense call, and several waves so that its work can hide behind them.
Sweep plan_sweep(const BackwardCall& call, const Entry& kernel, int members, Plan& plan) {
  const Pass& p = call.pass;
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

// A backward kernel's persistent blocks. Unequal jobs are drawn from counter `index` of the
// scratch.
Launch backward_launch(const BackwardCall& call, const Entry& kernel, BackwardParams params,
                       const Schedule& order, int index, const MapShapes& maps,
                       bool draws = false) {
  params.schedule = order;
  params.schedule.draws_first = draws_first(call);
  if (call.uneven() || params.schedule.draws_first || draws) {
    params.schedule.counter = params.scratch.counters + index;
  }
  return {kernel, std::min(order.count, call.multiprocessors), params, maps};
}

// Launches the kernel for dK and dV, after the preparation.
BackwardParams plan_keys(const BackwardCall& call, const Entry& keys, bool fused, Plan& plan) {
  const Pass& p = call.pass;
  const KeyParts parts = key_parts(
      call, keys,
      {.queries = true, .beside_dq = !fused, .each_head = fused && fused_splits_groups(call)});
  BackwardParams params{backward_params(call)};
  if (fused && parts.queries == 1) {
    params.scratch.sweep = plan_sweep(call, keys, p.group.value / parts.group, plan);
  }
  plan_preparation(call, keys, {fused, parts, true}, params, plan);
  params.schedule = key_schedule(call, keys, parts);
  plan.add_main(
      backward_launch(call, keys, params, params.schedule, 0,
                      map_shapes(p, 2, params.dout, p.heads, keys.queries, 1, keys.keys)));
  return params;
}

// Returns whether it has planned the whole pass.
bool try_fused(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Entry* kernel =
      !call.given.deterministic && fusing_pays(call, needs.size) ? try_kernel(needs) : nullptr;
  if (kernel) plan_conversions(call, plan_keys(call, *kernel, true, plan), plan);
  return kernel;
}

}  // namespace

void plan_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  if (try_fused(call, needs.as(Role::kFusedBackward), plan)) return;
  const Pass& p = call.pass;
  BackwardParams params = plan_keys(call, find_kernel(needs), false, plan);
  const Entry& kernel = find_kernel(needs.as(Role::kBackwardQueries));
  const QueryTiling tiling = choose_tiling(call, workload_of(call, false), {&kernel});
  params.fold = tiling.fold;
  // After a few waves for dK and dV, its blocks start far apart.
  const bool draws = params.schedule.count < 4 * call.multiprocessors;
  const Schedule order = tiling.schedule(call, p.queries, tiling.positions);
  plan.launches.push_back(backward_launch(call, kernel, params, order, 1,
                                          tiling.maps(p, params.dout, kernel.keys), draws));
  plan_conversions(call, params, plan);
}

// The kernel for dQ goes first, since it finds the norms.
void plan_walk_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  if (!call.masks.bias.data && try_fused(call, needs.as(Role::kMaskedFused), plan)) return;
  const Pass& p = call.pass;
  const bool wide = needs.role == Role::kWideDk;
  const Entry& queries = find_kernel(needs.as(wide ? Role::kWideDq : Role::kMaskedQueries));
  const Entry& keys = find_kernel(needs);
  BackwardParams params{backward_params(call)};
  const KeyParts parts = key_parts(call, keys, {.queries = true});
  plan_preparation(call, keys, {false, parts}, params, plan);
  const auto launch = [&](const Entry& entry, const Schedule& order, int index) {
    MapShapes maps = map_shapes(p, 2, params.dout, p.heads, entry.queries, 1, entry.keys);
    maps.bias = bias_map(call, entry);
    return backward_launch(call, entry, params, order, index, maps);
  };
  const Schedule by_keys = key_schedule(call, keys, parts);
  plan.launches.push_back(
      launch(queries, call.schedule(p.queries, {queries.queries, p.heads, 1, true}), 0));
  plan.add_main(launch(keys, by_keys, 1));
  if (wide) plan.launches.push_back(launch(find_kernel(needs.as(Role::kWideDv)), by_keys, 2));
  plan_bias_gradient(call, params, plan);
  plan_conversions(call, params, plan);
}

}  // namespace fa::hopper
