#include "host/backward.h"

#include <algorithm>
#include <cmath>

#include "host/tensor_map.h"

namespace fa {

BackwardPass::BackwardPass(const fa_backward_call& call, void* workspace)
    : Pass(call.attention, true, workspace) {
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
  return keys >= FA_FUSE;
}

void BackwardPass::reserve_scratch() {
  const Problem& p = problem_;
  Scratch& scratch = params_.scratch;
  scratch.counters = arena_.take<int>(2);
  scratch.stats_rows = slots(p.queries, kStatsGranule) * kStatsGranule;
  scratch.lse = arena_.take<float>(p.heads * scratch.stats_rows);
  scratch.delta = arena_.take<float>(p.heads * scratch.stats_rows);
  if (queries_kernel_) return;
  scratch.dq_rows = slots(p.queries, kDqGranule) * kDqGranule;
  scratch.dq_width = main_->head_dim;
  scratch.dq_vectors = hopper_;
  scratch.dq = arena_.take<float>(p.heads * scratch.dq_rows * scratch.dq_width);
}

void BackwardPass::launch_pass(const Launcher& launcher, Role role) const {
  const Entry& kernel = support_kernel(role, needs_.element);
  BackwardParams params = params_;
  params.schedule = schedule(problem_.queries, {kernel.queries, problem_.heads});
  params.schedule.tail_tiles = kMaxLength;  // all heads of a row together, as they lie in memory
  launcher.launch(kernel, params.schedule.count, {&params});
}

void BackwardPass::launch_tiles(const Launcher& launcher, const Entry& kernel, bool over_queries) const {
  const Problem& p = problem_;
  const int pack = hopper_ ? hopper_pack() : p.group.value;
  BackwardParams params = params_;
  params.schedule = over_queries ? schedule(p.queries, {kernel.queries, p.heads / pack, pack, true})
                                 : schedule(p.keys, {kernel.keys, p.kv_heads});
  if (!hopper_) return launcher.launch(kernel, params.schedule.count, {&params});
  if (uneven()) params.schedule.counter = params.scratch.counters + over_queries;
  const Boxes boxes = over_queries ? Boxes{64 / pack, pack, kernel.keys} : Boxes{kernel.queries, 1, kernel.keys};
  const TensorMaps maps = make_tensor_maps(p, 2, boxes, &params.dout);
  launcher.launch(kernel, persistent_blocks(params.schedule), {&params, &maps});
}

void BackwardPass::launch() const {
  const Launcher launcher(device_, attention_.stream);
  launch_pass(launcher, Role::kBackwardPrepare);
  launch_tiles(launcher, *main_, false);
  if (queries_kernel_) {
    launch_tiles(launcher, *queries_kernel_, true);
  } else {
    launch_pass(launcher, Role::kBackwardFinish);
  }
}

}  // namespace fa
