// How the Hopper kernels are launched. api/rows.h says which calls each planner gets.
#pragma once

#include "plan/plan.h"

namespace fa::hopper {

// The masked kernels could serve a softcap with dropout by itself, but a build may lack them.
inline constexpr Features kMasked = kBias | kMask | kBlockMask | kIndices;

bool masked_forward_pays(const ForwardCall& call, fa_family rival);
inline bool masked_backward_pays(const BackwardCall& call, fa_family) { return call.has(kMasked); }

void plan_forward(const ForwardCall& call, const Needs& needs, Plan& plan);
void plan_backward(const BackwardCall& call, const Needs& needs, Plan& plan);
// Of the masked and wide kernels.
void plan_walk_backward(const BackwardCall& call, const Needs& needs, Plan& plan);

}  // namespace fa::hopper
