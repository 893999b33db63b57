#include "hopper/walk_planner.h"

#include "hopper/tiling.h"
#include "host/backward.h"
#include "portable/planner.h"

namespace fa::hopper {
namespace {

bool suits_tma(const Bias& bias) {
  const int64_t strides = bias.batch_stride | bias.head_stride | bias.query_stride;
  return bias.key_stride == element_bytes(bias.element) &&
         (uintptr_t(bias.data) | strides) % 16 == 0;
}

}  // namespace

Refusal check_walk(const Call& call, Role masked, Role wide) {
  const Cache& cache = call.problem.cache;
  if (call.needs.modified) return "have masks and wide heads only with plain scores";
  if (call.masked()) {
    if (call.wide() || call.needs.dim_class > 128) return "have masks only up to head size 128";
    if (cache.page_table || cache.leftpad) return "have no masks with pages or a left pad";
    const Bias& bias = call.masks.bias;
    if (bias.data && !suits_tma(bias))
      return "need a bias with contiguous rows, aligned to 16 bytes";
  }
  const bool targeted = is_targeted(call.masked() ? masked : wide, coarse(call.needs));
  return call.attention.family == FA_AUTO && !targeted ? "are not in this build" : nullptr;
}

std::optional<MapShape> bias_map(const Call& call, const Entry& kernel) {
  const Bias& bias = call.masks.bias;
  if (!bias.data) return std::nullopt;
  return MapShape{{bias.data, bias.batch_stride, bias.query_stride, bias.head_stride},
                  element_bytes(bias.element),
                  call.problem.heads,
                  call.problem.keys.rows,
                  bias.query_stride ? kernel.queries : 1,
                  1};
}

// The kernel for dQ goes first, since it finds the norms.
void plan_walk_backward(const BackwardCall& call, Plan& plan) {
  const Problem& p = call.problem;
  const auto kernel = [&](Role masked, Role wide) -> const Entry& {
    return find_kernel(call.masked() ? masked : wide, coarse(call.needs));
  };
  const Entry& queries = kernel(Role::kHopperMaskedQueries, Role::kHopperWideDq);
  const Entry& keys = kernel(Role::kHopperMaskedKeys, Role::kHopperWideDk);
  BackwardParams params = backward_params(call);
  plan_preparation(call, keys, {false, group_parts(call, keys)}, params, plan);
  const auto launch = [&](const Entry& entry, const Schedule& order, int index) {
    Launch made =
        backward_launch(call, entry, params, order, index,
                        map_shapes(p, 2, params.dout, p.heads, entry.queries, 1, entry.keys));
    made.bias_map = bias_map(call, entry);
    return made;
  };
  const Schedule by_keys = call.schedule(p.keys, {keys.keys, p.heads / params.members});
  plan.launches.push_back(
      launch(queries, call.schedule(p.queries, {queries.queries, p.heads, 1, true}), 0));
  plan.add_main(launch(keys, by_keys, 1));
  if (call.wide()) {
    plan.launches.push_back(
        launch(find_kernel(Role::kHopperWideDv, coarse(call.needs)), by_keys, 2));
  }
  portable::plan_bias_gradient(call, params, plan);
  plan_conversions(call, params, plan);
}

}  // namespace fa::hopper
