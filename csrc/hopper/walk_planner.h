// What the masked and wide kernels need beyond the plain ones' plans.
#pragma once

#include "host/plan.h"

namespace fa::hopper {

// For a call that is masked or wide. `masked` and `wide` are the roles that would serve it.
Refusal check_walk(const Call& call, Role masked, Role wide);

// Null without a bias.
std::optional<MapShape> bias_map(const Call& call, const Entry& kernel);

void plan_walk_backward(const BackwardCall& call, Plan& plan);

}  // namespace fa::hopper
