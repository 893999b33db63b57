#include "support/plan_backward.h"

#include <algorithm>

#include "plan/masks.h"
#include "support/params.h"

namespace fa {

BackwardParams backward_params(const BackwardCall& call) {
  const fa_backward_call& given = call.given;
  BackwardParams params{};
  params.pass = call.pass;
  params.dout = to_tensor(given.dout, 2);
  params.dq = to_tensor(given.dq, 2);
  params.dk = to_tensor(given.dk, 2);
  params.dv = to_tensor(given.dv, 2);
  params.dlse = given.dlse;
  params.delta = given.delta;
  params.masks = call.masks;
  params.dbias = to_bias(given.dbias);
  return params;
}

int group_parts(const BackwardCall& call, const Entry& keys_kernel) {
  return key_parts(call, keys_kernel, {}).group;
}

Schedule key_schedule(const BackwardCall& call, const Entry& keys_kernel, const KeyParts& parts) {
  return call.schedule(call.pass.keys, {keys_kernel.keys, call.pass.kv_heads * parts.count()});
}

void plan_preparation(const BackwardCall& call, const Entry& keys_kernel, const Sums& sums,
                      BackwardParams& params, Plan& plan) {
  const Pass& p = call.pass;
  const auto reserve_sum = [&](const Axis& axis, int heads, int width) {
    const int64_t rows = call.slots(axis, kSumGranule) * kSumGranule;
    return Sum{plan.arena.take<float>(heads * rows * width), rows, heads, width};
  };
  Scratch& scratch = params.scratch;
  params.members = p.group.value / sums.parts.group;
  scratch.counters = plan.arena.take<int>(kScratchCounters);
  scratch.stats_rows = call.slots(p.queries, kStatsGranule) * kStatsGranule;
  scratch.lse = plan.arena.take<float>(p.heads * scratch.stats_rows);
  scratch.minus_delta = plan.arena.take<float>(p.heads * scratch.stats_rows);
  if (call.masks.bias.data) scratch.norms = plan.arena.take<float>(p.heads * scratch.stats_rows);
  if (sums.dq) {
    scratch.dq = reserve_sum(p.queries, p.heads, keys_kernel.head_dim);
    scratch.dq.vectors = sums.vectors;
  }
  params.schedule = call.memory_order(p.queries, kStatsGranule, p.heads);
  int64_t blocks = params.schedule.count;
  if (sums.parts.count() > 1) {
    scratch.summed_heads = call.given.deterministic ? Divisor(params.members) : p.group;
    const int heads = p.heads / scratch.summed_heads.value;
    scratch.dk = reserve_sum(p.keys, heads, keys_kernel.head_dim);
    scratch.dv = reserve_sum(p.keys, heads, keys_kernel.value_dim);
    blocks += ceil_div(heads * scratch.dk.rows, kZeroedRows);
  }
  plan.launches.push_back(
      {support_kernel(Role::kBackwardPrepare, call.element()), checked_count(blocks), params});
}

void plan_conversions(const BackwardCall& call, const BackwardParams& params, Plan& plan) {
  const Pass& p = call.pass;
  const Scratch& scratch = params.scratch;
  ConvertParams all{p, {}, scratch.sweep};
  auto& [dq, dk, dv] = all.gradients;
  if (scratch.dq.data) {
    dq = {call.memory_order(p.queries, kStatsGranule, p.heads), scratch.dq, params.dq, p.head_dim,
          p.scale};
  }
  if (scratch.dk.data) {
    const Schedule order = call.memory_order(p.keys, kStatsGranule, p.kv_heads);
    dk = {order, scratch.dk, params.dk, p.head_dim, p.scale};
    dv = {order, scratch.dv, params.dv, p.value_dim, p.modifiers.dropout_gain};
  }
  const int blocks = checked_count(dq.schedule.count + int64_t{2} * dk.schedule.count);
  if (blocks)
    plan.launches.push_back({support_kernel(Role::kConvert, call.element()), blocks, all});
}

}  // namespace fa
