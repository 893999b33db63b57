#include "hopper/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "host/backward.h"
#include "host/forward.h"
#include "host/validate.h"

namespace fa::hopper {
namespace {

Refusal check_scores(const Call& call, Role role) {
  const fa_attention& a = call.attention;
  // The kernels take the row maximum before they scale.
  if (float(a.scale) <= 0) return "need a positive scale";
  if (a.alibi_slopes || a.dropout > 0) return "have neither ALiBi nor dropout";
  if (a.family == FA_AUTO && !is_targeted(role, call.needs)) return "are not in this build";
  return nullptr;
}

// The query heads that are folded into a tile.
int fold_of(const Call& call) { return std::gcd(call.problem.group.value, 64); }

int persistent_blocks(const Call& call, const Schedule& schedule) {
  return std::min(schedule.count, call.device.multiprocessors);
}

// The boxes of Q and of `out`, and those of K and V.
MapShapes map_shapes(const Problem& p, int bytes, const Tensor& out, int positions, int heads,
                     int keys) {
  return {{p.q, bytes, p.heads, p.head_dim, positions, heads},
          {p.k, bytes, p.kv_heads, p.head_dim, keys, 1},
          {p.v, bytes, p.kv_heads, p.value_dim, keys, 1},
          {out, 2, p.heads, p.value_dim, positions, heads}};
}

// A tall tile pays where its edges waste little, and where there are several for each SM.
bool tall_tiles_pay(const ForwardCall& call) {
  const Problem& p = call.problem;
  const int64_t rows = int64_t{p.queries.offsets ? 1 : p.batch} * p.queries.rows * p.heads;
  const bool narrow_edges =
      fold_of(call) >= 4 || (call.needs.dim_class == 96 && call.longest_q >= 4096);
  return narrow_edges && rows >= 1024 * call.device.multiprocessors;
}

// Transposing FP8 V ahead costs a pass over it, which only enough queries for each key repay. A
// cache is left alone, as the copy would need room for all of its capacity.
void plan_transposition(const ForwardCall& call, int value_dim, ForwardParams& params,
                        MapShapes& maps, Plan& plan) {
  const Problem& p = call.problem;
  const fa_forward_call& given = call.given;
  const int64_t readers =
      std::min<int64_t>(call.longest_q, int64_t{p.window.left} + p.window.right);
  const int64_t rows = call.slots(p.keys, kTransposedKeys) * value_dim;
  const bool cached = given.page_table || given.batch_index || given.append || p.cache.leftpad;
  if (readers * p.group.value < 4096 || cached || rows > kMaxLength) return;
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

// Fusing saves two products in seven, but must zero and convert an fp32 dQ: a cost for each query,
// which only enough keys repay.
bool fusing_pays(const BackwardCall& call) {
  const Problem& p = call.problem;
  // Long sequences hold most of the work, so the typical length lies above the mean.
  const auto typical = [&](const Axis& axis, int longest) {
    return axis.offsets ? std::sqrt(double(axis.rows) / p.batch * longest) : longest;
  };
  double keys = typical(p.keys, call.longest_k);
  if (p.window.right == 0) keys -= std::min(typical(p.queries, call.longest_q), keys) / 2;
  keys = std::min(keys, double(p.window.left) + p.window.right);
  if (p.window.chunked) keys = std::min<double>(keys, p.window.chunk.value);
  // Under a mask it also splits the groups, and then needs fp32 sums of dK and dV too.
  return keys >= call.needs.dim_class * (p.group.value > 1 && call.uneven() ? 16 : 10);
}

}  // namespace

Refusal check_device(const Device& device) {
  return device.sm == 90 ? nullptr : "need a GPU of compute capability 9.0";
}

Refusal plan_forward(const ForwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  if (const Refusal refusal = check_scores(call, Role::kHopperForward)) return refusal;
  // TMA copies whole boxes of a page, and a left pad may end inside one.
  if (p.cache.page_table && p.cache.leftpad) return "have no left pad in a paged cache";
  if (decodes(call, 16)) return "leave a few queries to the decode kernel";

  Needs needs = call.needs;
  needs.tall = tall_tiles_pay(call);
  const Entry& kernel = find_kernel(Role::kHopperForward, needs);
  const int fold = fold_of(call);
  ForwardParams params = forward_params(call);
  plan_append(call, params, plan);
  reserve_partials(call, splits_for_tiles(call, kernel, fold), params, plan);

  const int units = checked_count(int64_t{p.heads / fold} * params.partials.splits);
  Schedule& order = params.schedule = call.schedule(p.queries, {kernel.queries, units, fold, true});
  const int blocks = persistent_blocks(call, order);
  const bool draws = blocks < order.count && call.uneven();
  if (draws) order.counter = plan.arena.take<int>(1);
  params.key_alignment = p.cache.page_table ? std::gcd(p.keys.rows, kernel.keys & -kernel.keys) : 1;
  MapShapes maps = map_shapes(params.problem, element_bytes(needs.element), p.out, 64 / fold, fold,
                              p.cache.page_table ? params.key_alignment : kernel.keys);
  if (needs.element == FA_E4M3) plan_transposition(call, kernel.value_dim, params, maps, plan);
  if (draws) {
    // This one must not start early: the attention kernel reads its inputs without waiting for it.
    plan.launches.push_back(
        {&support_kernel(Role::kZeroCounter, needs.element), 1, order.counter, {}, false});
  }
  plan.add_main({&kernel, blocks, params, maps});
  plan_merge(call, params, plan);
  return nullptr;
}

Refusal plan_backward(const BackwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  if (const Refusal refusal = check_scores(call, Role::kHopperBackwardKeys)) return refusal;
  const Entry* fused = !call.given.deterministic && fusing_pays(call)
                           ? try_kernel(Role::kHopperBackwardFused, call.needs)
                           : nullptr;
  const Entry& keys = fused ? *fused : find_kernel(Role::kHopperBackwardKeys, call.needs);
  // A whole group's Q, dO and dQ would not stay in L2 between the key tiles that use them.
  const int parts = fused && call.uneven() ? p.group.value : group_parts(call, keys);
  BackwardParams params = backward_params(call);
  plan_preparation(call, keys, {fused != nullptr, parts, true}, params, plan);

  const auto launch = [&](const Entry& kernel, Schedule order, int counter, int positions,
                          int heads) {
    if (call.uneven()) order.counter = params.scratch.counters + counter;
    params.schedule = order;
    return Launch{&kernel, persistent_blocks(call, order), params,
                  map_shapes(p, 2, params.dout, positions, heads, kernel.keys)};
  };
  plan.add_main(launch(keys, call.schedule(p.keys, {keys.keys, p.heads / params.members}), 0,
                       keys.queries, 1));
  if (!fused) {
    const Entry& kernel = find_kernel(Role::kHopperBackwardQueries, call.needs);
    const int fold = fold_of(call);
    const Schedule order = call.schedule(p.queries, {kernel.queries, p.heads / fold, fold, true});
    plan.launches.push_back(launch(kernel, order, 1, 64 / fold, fold));
  }
  plan_conversions(call, params, plan);
  return nullptr;
}

}  // namespace fa::hopper
