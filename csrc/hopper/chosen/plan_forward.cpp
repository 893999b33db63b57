#include <algorithm>
#include <numeric>

#include "hopper/chosen/planner.h"
#include "hopper/chosen/tiling.h"
#include "support/plan_forward.h"

namespace fa::hopper {
namespace {

// The parts of each row of indices with which so many workers end soonest, or at most those that
// the caller asks for. They make at most three waves, which bounds the partial results.
int count_parts(const ForwardCall& call, int64_t jobs, int workers) {
  constexpr int kStepsToStart = 2, kStepsToMerge = 3;
  const int steps = ceil_div(call.named_keys(), kChosenKeys);
  const int most = int(std::clamp<int64_t>(3 * workers / jobs, 1, steps));
  if (call.splits() > 0) return int(std::min<int64_t>(call.splits(), most));
  const auto time = [&](int parts) {
    return ceil_div(jobs * parts, workers) * (ceil_div(steps, parts) + kStepsToStart) +
           (parts > 1 ? kStepsToMerge + parts / 16 : 0);
  };
  int best = 1;
  for (int parts = 2; parts <= most; ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

// All but the counter, for so many workers.
ChosenForwardParams chosen_params(const ForwardCall& call, const QueryTiling& tiling, int workers,
                                  Plan& plan) {
  const Pass& p = call.pass;
  ChosenForwardParams params{{forward_params(call)}, call.indices};
  plan_append(call, params, plan);
  params.fold = tiling.fold;
  const int64_t tiles = int64_t{p.batch} * ceil_div(call.longest_q, tiling.positions);
  const int parts = count_parts(call, tiles * tiling.units(p), workers);
  params.schedule = chosen_schedule(call, tiling, parts);
  if (parts > 1) {
    params.partials.fixed_parts = Divisor(parts);
    params.partials.longest_q = call.longest_q;
    reserve_partials(call, 0, int64_t{parts} * p.batch * call.longest_q * p.heads, params, plan);
  }
  // Padding and the band make jobs unequal, and the host cannot tell by how much.
  if (params.schedule.count > workers) {
    params.schedule.counter = plan.arena.take<int>(1);
    plan_zero_counter(params.schedule.counter, plan);
  }
  return params;
}

void launch(const ForwardCall& call, const Entry& kernel, const ChosenForwardParams& params,
            const MapShapes& maps, Plan& plan) {
  plan.add_main({kernel, std::min(params.schedule.count, call.multiprocessors), params, maps});
  plan_merge(call, call.pass.batch, params, plan);
}

// The rows of a page that one TMA copy takes.
int page_box(const Pass& p) { return std::gcd(p.keys.rows, kChosenKeys); }

// Whether a row of indices has further positions or further heads for a second warpgroup.
bool shares_keys(const Call& call) {
  return int64_t{call.pass.group.value} << call.indices.query_shift > 64;
}

QueryTiling blocks_tiling(const ForwardCall& call, const Needs& needs) {
  const int group = call.pass.group.value, positions = 1 << call.indices.query_shift;
  const Entry& kernel = find_kernel(needs.as(needs.role, shares_keys(call) ? 128 : 64));
  return positions == 1 ? one_query_tiling(call, kernel)
                        : QueryTiling(kernel, group, 1, positions == 64);
}

}  // namespace

// An invariant call's bits must not depend on whether its k and v lie in one place.
bool latent_forward_pays(const ForwardCall& call, fa_family) {
  return call.has(kIndices) && suits_latent_kernels(call) &&
         (call.has(kQv) || !call.has(kInvariance));
}

bool blocks_forward_pays(const ForwardCall& call, fa_family rival) {
  const Pass& p = call.pass;
  if (p.cache.page_table && (page_box(p) < 8 || p.cache.leftpad)) return false;
  return suits_block_kernels(call, rival, shares_keys(call) ? 128 : 64);
}

void plan_latent_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const QueryTiling tiling = one_query_tiling(call, find_kernel(needs));
  ChosenForwardParams params = chosen_params(call, tiling, call.multiprocessors, plan);
  Schedule& order = params.schedule;
  if (order.counter) order.draws_ahead_until = order.count - 4 * call.multiprocessors;
  const Pass& p = params.pass;
  launch(call, *tiling.kernel, params, tiling.maps(p, needs.latent ? params.qv : p.q, 1), plan);
}

void plan_blocks_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const QueryTiling tiling = blocks_tiling(call, needs);
  const int teams = tiling.warpgroups == 1 ? kForwardTeams : 1;
  ChosenForwardParams params = chosen_params(call, tiling, teams * call.multiprocessors, plan);
  params.schedule.draws_first = params.schedule.counter;
  const Pass& p = params.pass;
  params.page_box = p.cache.page_table ? page_box(p) : kChosenKeys;
  launch(call, *tiling.kernel, params, tiling.maps(p, p.out, params.page_box), plan);
}

}  // namespace fa::hopper
