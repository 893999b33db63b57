#include "portable/planner.h"

#include <algorithm>
#include <numeric>

#include "host/backward.h"
#include "host/forward.h"

namespace fa::portable {
namespace {

void plan_decode(const ForwardCall& call, ForwardParams& params, Plan& plan) {
  const Problem& p = call.problem;
  Needs any_variant = call.needs;
  any_variant.modified = false;
  const Entry& kernel = find_kernel(Role::kPortableDecode, any_variant);
  const int units = p.kv_heads * ceil_div(call.longest_q * p.group.value, kernel.queries);
  // One block on each SM already saturates memory; more would only lengthen the merge.
  const int shares = call.device.multiprocessors / units,
            sequences = p.batch + (p.queries.offsets ? 2 : 0);

  // Every block reads all lengths to find its share, which a very large batch would not repay.
  const int automatic = p.batch > 256 ? 1 : std::min(shares, call.longest_k / (2 * kernel.keys));
  const bool ragged = call.given.splits == 0 && p.batch > 1 && (p.keys.used || p.keys.offsets);
  reserve_partials(call, ragged ? automatic : std::min(automatic, shares / p.batch), params, plan);
  const int splits = params.partials.splits;
  params.decode_shares = ragged && splits > 1 ? shares : 0;
  params.schedule.heads = Divisor(units);
  const int64_t slots = params.decode_shares ? shares + sequences : int64_t{sequences} * splits;
  plan.add_main({&kernel, checked_count(slots * units), params});
}

void plan_tiles(const ForwardCall& call, ForwardParams& params, Plan& plan) {
  const Problem& p = call.problem;
  const Entry& kernel = find_kernel(Role::kPortableForward, call.needs);
  reserve_partials(call, splits_for_tiles(call, kernel, p.group.value), params, plan);
  const int units = checked_count(int64_t{p.kv_heads} * params.partials.splits);
  params.schedule = call.schedule(p.queries, {kernel.queries, units, p.group.value, true});
  params.key_alignment = p.cache.page_table ? std::gcd(p.keys.rows, kernel.keys & -kernel.keys) : 1;
  plan.add_main({&kernel, params.schedule.count, params});
}

}  // namespace

Refusal check_device(const Device&) { return nullptr; }

Refusal plan_forward(const ForwardCall& call, Plan& plan) {
  if (call.needs.element == FA_E4M3) return "have no FP8, which needs the hopper kernels";
  ForwardParams params = forward_params(call);
  plan_append(call, params, plan);
  // The decode kernel reads K and V once for each 16 rows, so it serves only a few.
  decodes(call, 48) ? plan_decode(call, params, plan) : plan_tiles(call, params, plan);
  plan_merge(call, params, plan);
  return nullptr;
}

Refusal plan_backward(const BackwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  const bool deterministic = call.given.deterministic;
  const Entry& keys = find_kernel(Role::kPortableBackwardKeys, call.needs);
  BackwardParams params = backward_params(call);
  plan_preparation(call, keys, {!deterministic, group_parts(call, keys)}, params, plan);
  params.schedule = call.schedule(p.keys, {keys.keys, p.heads / params.members});
  plan.add_main({&keys, params.schedule.count, params});
  if (deterministic) {
    const Entry& kernel = find_kernel(Role::kPortableBackwardQueries, call.needs);
    params.schedule = call.schedule(p.queries, {kernel.queries, p.kv_heads, p.group.value, true});
    plan.launches.push_back({&kernel, params.schedule.count, params});
  }
  plan_conversions(call, params, plan);
  return nullptr;
}

}  // namespace fa::portable
