#include "portable/planner.h"

#include <algorithm>

#include "support/mask_plans.h"
#include "support/plan_backward.h"
#include "support/plan_forward.h"

namespace fa::portable {
namespace {

// The typical lengths up to which the short kernels are faster. Large tiles waste more on ragged
// sequences, so those count as short for longer.
struct ShortKeys {
  int even, ragged;
};
constexpr ShortKeys kForward{64, 300}, kForwardBesideHopper{64, 96},
    kForwardBesideHopperAt64{64, 224};
// At size 32, only plain scores have a large tile of their own.
constexpr ShortKeys kPlainForwardAt32{192, 300}, kForwardAt32{512, 512};
constexpr ShortKeys kBackward{128, 300}, kBackwardBesideHopper{128, 160};

// From so many keys on, Hopper's fused backward is faster at size 32, although it runs as 64.
constexpr int kFewNarrowKeys = 384;

constexpr int kLongestShortTile = 64, kTinyKeys = 192;

// The short kernels read a bias only along its keys.
bool has_adjacent_keys(const Bias& bias) {
  return bias.data && bias.key_stride == element_bytes(bias.element);
}

// A call that names the Hopper family keeps its kernels.
bool is_short(const Call& call, fa_family rival, ShortKeys usual, ShortKeys beside_hopper) {
  const ShortKeys most = rival == FA_HOPPER ? beside_hopper : usual;
  const double keys = call.typical_k();
  return keys <= (keys < 0.75 * call.longest_k ? most.ragged : most.even) &&
         !(rival == FA_HOPPER && call.attention.family == FA_HOPPER);
}

// With an SM for each block, latency counts, and the short kernel needs no TMA descriptors.
bool is_tiny(const Call& call) {
  const int64_t blocks = call.slots(call.pass.queries, kLongestShortTile) * call.pass.heads;
  return !call.has(~(kPages | kLeftPad)) && call.longest_k <= kTinyKeys &&
         blocks <= call.multiprocessors;
}

// The smallest short tile that holds a typical sequence's keys.
Needs short_tile(const Call& call, const Needs& needs) {
  const double keys = call.typical_k();
  return needs.as(needs.role, keys <= 16 ? 16 : keys <= 32 ? 32 : kLongestShortTile);
}

}  // namespace

bool short_forward_pays(const ForwardCall& call, fa_family rival) {
  const int size = std::max(call.pass.head_dim, call.pass.value_dim);
  if (rival == FA_HOPPER && call.attention.family != FA_HOPPER && is_tiny(call)) return true;
  const ShortKeys at_32 = call.features & ~(kPages | kLeftPad) ? kForwardAt32 : kPlainForwardAt32;
  return is_short(call, rival, size <= 32 ? at_32 : kForward,
                  size <= 64 ? kForwardBesideHopperAt64 : kForwardBesideHopper);
}

// A block takes all queries of its keys, so those must be few, or the blocks many.
bool short_backward_pays(const BackwardCall& call, fa_family rival) {
  const Pass& p = call.pass;
  const bool parallel = call.typical_q() * p.group.value <= 256 ||
                        int64_t{p.batch} * p.kv_heads >= 4 * call.multiprocessors;
  return parallel && is_short(call, rival, kBackward, kBackwardBesideHopper);
}

bool short_masked_forward_pays(const ForwardCall& call, fa_family rival) {
  return has_adjacent_keys(call.masks.bias) && short_forward_pays(call, rival);
}

// Only floats need norms, and so a single tile: see short.cuh.
bool short_masked_backward_pays(const BackwardCall& call, fa_family rival) {
  const bool fits = call.has(kMask) || call.pass.keys.rows <= kLongestShortTile;
  return fits && has_adjacent_keys(call.masks.bias) && short_backward_pays(call, rival);
}

// Size 32 has no kernel for dQ.
bool narrow_backward_pays(const BackwardCall& call, fa_family rival) {
  const bool beats_hopper = call.attention.family != FA_HOPPER && call.typical_k() < kFewNarrowKeys;
  return !call.given.deterministic && (rival != FA_HOPPER || beats_hopper);
}

void plan_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel = find_kernel(needs);
  const int folded = call.masks.folded_heads.value;
  ForwardParams params = forward_params(call);
  plan_append(call, params, plan);
  params.schedule = call.schedule(p.queries, {kernel.queries, p.heads / folded, folded, true});
  const int blocks = resident_forward_blocks(needs, kernel) * call.multiprocessors;
  if (may_split(call) && !fix_parts(call, kernel, blocks / params.schedule.count, params, plan)) {
    plan_splits(call, kernel, blocks, params, plan);
  }
  if (needs.role == Role::kWideningForward)
    plan_widening(call, kernel, call.element(), params, plan);
  plan.add_main({kernel, params.schedule.count * params.partials.fixed_parts.value, params});
  plan_merge(call, p.batch, params, plan);
}

void plan_short_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  plan_forward(call, short_tile(call, needs), plan);
}

// Under a bias the kernel for dQ goes first in any case, since it finds the norms.
void plan_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const bool deterministic = call.given.deterministic, masked = needs.role == Role::kMaskedKeys;
  const Entry& keys = find_kernel(needs.as(needs.role, call.longest_q <= 64 ? 64 : 0));
  BackwardParams params = backward_params(call);
  const KeyParts parts = key_parts(call, keys, {.queries = true});
  plan_preparation(call, keys, {!deterministic, parts}, params, plan);
  if (deterministic || call.has(kBias)) {
    const Entry& kernel =
        find_kernel(needs.as(masked ? Role::kMaskedQueries : Role::kBackwardQueries));
    const int folded = call.masks.folded_heads.value;
    params.schedule = call.schedule(p.queries, {kernel.queries, p.heads / folded, folded, true});
    plan.launches.push_back({kernel, params.schedule.count, params});
  }
  params.schedule = key_schedule(call, keys, parts);
  plan.add_main({keys, params.schedule.count, params});
  plan_bias_gradient(call, params, plan);
  plan_conversions(call, params, plan);
}

void plan_short_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Entry& kernel = find_kernel(short_tile(call, needs));
  BackwardParams params = backward_params(call);
  params.schedule = call.schedule(call.pass.keys, {kernel.keys, call.pass.kv_heads});
  if (params.dbias.data) {
    params.scratch.stats_rows = call.slots(call.pass.queries, kStatsGranule) * kStatsGranule;
    params.scratch.norms = plan.arena.take<float>(call.pass.heads * params.scratch.stats_rows);
  }
  plan.add_main({kernel, params.schedule.count, params});
  plan_bias_gradient(call, params, plan);
}

// The kernel for dQ goes first, since it finds the norms.
void plan_general_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& queries = find_kernel(needs.as(Role::kGeneralQueries));
  const Entry& keys = find_kernel(needs);
  BackwardParams params = backward_params(call);
  const KeyParts parts = key_parts(call, keys, {});
  plan_preparation(call, keys, {false, parts}, params, plan);
  params.schedule = call.schedule(p.queries, {queries.queries, p.heads, 1, true});
  plan.launches.push_back({queries, params.schedule.count, params});
  params.schedule = key_schedule(call, keys, parts);
  plan.add_main({keys, params.schedule.count, params});
  plan_bias_gradient(call, params, plan);
  plan_conversions(call, params, plan);
}

}  // namespace fa::portable
