#include <algorithm>

#include "hopper/chosen/planner.h"
#include "hopper/chosen/tiling.h"
#include "support/chosen/plan.h"
#include "support/mask_plans.h"
#include "support/plan_backward.h"

namespace fa::hopper {
namespace {

// Whether L2 cannot hold a head's sums beside its keys, and a job has tiles to put in order.
bool ordering_pays(const Call& call) {
  constexpr int kFewestOrderedTiles = 4;
  const double sum_bytes =
      call.keys_seen() * sizeof(float) * (call.pass.head_dim + call.pass.value_dim);
  return call.has(kIndices) && sum_bytes > call.device.l2_bytes / 2 &&
         call.named_keys() >= kFewestOrderedTiles * kChosenKeys;
}

}  // namespace

// Its atomic sums would differ from run to run.
bool latent_backward_pays(const BackwardCall& call, fa_family) {
  return suits_latent_kernels(call) && !call.given.deterministic;
}

bool blocks_backward_pays(const BackwardCall& call, fa_family rival) {
  return call.indices.query_shift > 0 && suits_block_kernels(call, rival, 64);
}

void plan_latent_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel = find_kernel(needs);
  const QueryTiling tiling = one_query_tiling(call, kernel);
  LatentBackwardParams params{{backward_params(call), tiling.fold}, call.indices};
  params.qv = to_tensor(call.attention.qv, 2);
  params.dqv = to_tensor(call.given.dqv, 2);
  params.sums = reserve_key_sums(call, plan);
  const bool orders = ordering_pays(call);
  if (orders) params.indices = plan_ordered_indices(call, plan);
  plan_preparation(call, kernel, {false, 1}, params, plan);
  if (orders) params.place = reinterpret_cast<unsigned*>(params.scratch.counters + 1);
  params.schedule = chosen_schedule(call, tiling);
  params.schedule.counter = params.scratch.counters;
  MapShapes maps = tiling.maps(p, params.dout, 1);
  maps.k = maps.out;
  maps.k.tensor = needs.latent ? params.qv : p.q;
  plan.add_main({kernel, std::min(params.schedule.count, call.multiprocessors), params, maps});
  plan_key_conversion(call, params.sums, plan);
}

void plan_blocks_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry &keys = find_kernel(needs),
              &queries = find_kernel(needs.as(Role::kChosenBlocksQueries));
  const QueryTiling tiling(queries, p.group.value, 1, true);
  BlocksBackwardParams params{{backward_params(call), tiling.fold}, call.indices};
  params.choosers = plan_inversion(call, plan);
  plan_preparation(call, keys, {false, group_parts(call, keys)}, params, plan);
  const auto launch = [&](const Entry& kernel, const Schedule& order, int index) {
    params.schedule = order;
    if (order.count > kBackwardTeams * call.multiprocessors) {
      params.schedule.counter = params.scratch.counters + index;
      params.schedule.draws_first = true;
    }
    return Launch(kernel, std::min(order.count, call.multiprocessors), params,
                  map_shapes(p, 2, params.dout, p.heads, kernel.queries, 1, kernel.keys));
  };
  plan.add_main(launch(keys, call.schedule(p.keys, {keys.keys, p.heads / params.members}), 0));
  plan.launches.push_back(launch(queries, chosen_schedule(call, tiling), 1));
  plan_conversions(call, params, plan);
}

}  // namespace fa::hopper
