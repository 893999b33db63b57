#include "host/backward.h"

#include <algorithm>
#include <cmath>

#include "host/tensor_map.h"

namespace fa {

BackwardPass::BackwardPass(const fa_backward_call& call, void* workspace)
    : Pass(call.attention, workspace) {
  hopper_ = hopper_serves(Role::kHopperBackwardKeys);
  if (!hopper_) {
    main_ = &find_kernel(Role::kPortableBackwardKeys, needs_);
    if (call.deterministic) queries_kernel_ = &find_kernel(Role::kPortableBackwardQueries, needs_);
  } else if (call.deterministic || !fusing_pays() ||
             !(main_ = try_kernel(Role::kHopperBackwardFused, needs_))) {
    main_ = &find_kernel(Role::kHopperBackwardKeys, needs_);
    queries_kernel_ = &find_kernel(Role::kHopperBackwardQueries, needs_);
  }
  params_ = {.problem = problem_,
             .members = problem_.group.value / (call.deterministic ? 1 : group_parts()),
             .dout = to_tensor(call.dout, 2),
             .dq = to_tensor(call.dq, 2),
             .dk = to_tensor(call.dk, 2),
             .dv = to_tensor(call.dv, 2),
             .dlse = call.dlse,
             .delta = call.delta};
  reserve_scratch();
}

// Fusing saves two products in seven, but must zero and convert an fp32 dQ: a cost for each query,
// which only enough keys repay.
bool BackwardPass::fusing_pays() const {
  const Problem& p = problem_;
  // Long sequences hold most of the work, so the typical length lies above the mean.
  const auto typical = [&](const Axis& axis, int longest) {
    return axis.offsets ? std::sqrt(double(axis.rows) / p.batch * longest) : longest;
  };
  double keys = typical(p.keys, longest_k_);
  if (p.window.right == 0) keys -= std::min(typical(p.queries, longest_q_), keys) / 2;
  keys = std::min(keys, double(p.window.left) + p.window.right);
  if (p.window.chunked) keys = std::min<double>(keys, p.window.chunk.value);
  // Under a mask it also splits the groups, and then needs fp32 sums of dK and dV too.
  return keys >= needs_.dim_class * (p.group.value > 1 && uneven() ? 16 : 10);
}

// Into how many parts each group of query heads is split. Parts must add up their dK and dV.
int BackwardPass::group_parts() const {
  const Problem& p = problem_;
  // A whole group's Q, dO and dQ would not stay in L2 between the key tiles that use them.
  if (hopper_ && !queries_kernel_ && uneven()) return p.group.value;
  const int64_t tiles =
      ceil_div(p.keys.rows, main_->keys) * int64_t{p.keys.offsets ? 1 : p.batch} * p.kv_heads;
  const int wanted = (uneven() ? 2 : 1) * device_.multiprocessors * 9 / 10;
  // Each part should still be long enough to repay its additions.
  const int most = std::min<int64_t>(p.group.value, int64_t{longest_q_} * p.group.value / 1024);
  int parts = 1;
  for (int more = 2; more <= most && tiles * parts < wanted; ++more) {
    if (p.group.value % more == 0) parts = more;
  }
  return parts;
}

Sum BackwardPass::reserve_sum(const Axis& axis, int heads, int width) {
  const int64_t rows = slots(axis, kSumGranule) * kSumGranule;
  return {arena_.take<float>(heads * rows * width), rows, width};
}

void BackwardPass::reserve_scratch() {
  const Problem& p = problem_;
  Scratch& scratch = params_.scratch;
  scratch.counters = arena_.take<int>(2);
  scratch.stats_rows = slots(p.queries, kStatsGranule) * kStatsGranule;
  scratch.lse = arena_.take<float>(p.heads * scratch.stats_rows);
  scratch.minus_delta = arena_.take<float>(p.heads * scratch.stats_rows);
  if (!queries_kernel_) {
    scratch.dq = reserve_sum(p.queries, p.heads, main_->head_dim);
    scratch.dq.vectors = hopper_;
  }
  if (params_.members < p.group.value) {
    scratch.dk = reserve_sum(p.keys, p.kv_heads, main_->head_dim);
    scratch.dv = reserve_sum(p.keys, p.kv_heads, main_->value_dim);
  }
}

void BackwardPass::launch_conversion(const Launcher& launcher, const Sum& from, const Tensor& to,
                                     bool of_keys, int width, float factor) const {
  if (!from.data) return;
  const Problem& p = problem_;
  const Schedule order = of_keys ? memory_order(p.keys, kStatsGranule, p.kv_heads)
                                 : memory_order(p.queries, kStatsGranule, p.heads);
  const ConvertParams params{p, order, of_keys, from, to, width, factor};
  launcher.launch(support_kernel(Role::kConvert, needs_.element), order.count, {&params});
}

void BackwardPass::launch_tiles(const Launcher& launcher, const Entry& kernel,
                                bool over_queries) const {
  const Problem& p = problem_;
  const int fold = hopper_ ? hopper_fold() : p.group.value;
  BackwardParams params = params_;
  params.schedule = over_queries ? schedule(p.queries, {kernel.queries, p.heads / fold, fold, true})
                                 : schedule(p.keys, {kernel.keys, p.heads / params.members});
  if (!hopper_) return launcher.launch(kernel, params.schedule.count, {&params});
  if (uneven()) params.schedule.counter = params.scratch.counters + over_queries;
  const Boxes boxes =
      over_queries ? Boxes{64 / fold, fold, kernel.keys} : Boxes{kernel.queries, 1, kernel.keys};
  const TensorMaps maps = make_tensor_maps(p, 2, boxes, params.dout);
  launcher.launch(kernel, persistent_blocks(params.schedule), {&params, &maps});
}

void BackwardPass::launch() const {
  const Launcher launcher(device_, attention_.stream);
  const Problem& p = problem_;
  const Scratch& scratch = params_.scratch;
  for (const Sum& sum : {scratch.dk, scratch.dv}) {
    if (sum.data) launcher.zero(sum.data, p.kv_heads * sum.rows * sum.width * sizeof(float));
  }
  BackwardParams preparation = params_;
  preparation.schedule = memory_order(p.queries, kStatsGranule, p.heads);
  launcher.launch(support_kernel(Role::kBackwardPrepare, needs_.element),
                  preparation.schedule.count, {&preparation});
  launch_tiles(launcher, *main_, false);
  if (queries_kernel_) launch_tiles(launcher, *queries_kernel_, true);
  launch_conversion(launcher, scratch.dq, params_.dq, false, p.head_dim, p.scale);
  launch_conversion(launcher, scratch.dk, params_.dk, true, p.head_dim, p.scale);
  launch_conversion(launcher, scratch.dv, params_.dv, true, p.value_dim, p.modifiers.dropout_gain);
}

}  // namespace fa
