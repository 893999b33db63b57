// How the portable kernels for indices are launched, and when they pay.
#pragma once

#include "plan/plan.h"

namespace fa::portable {

// Whether gathering is faster than visiting every key under a mask that is made of the indices.
bool gathering_pays(const ForwardCall& call, fa_family rival);
bool scattering_pays(const BackwardCall& call, fa_family rival);
bool by_keys_forward_pays(const ForwardCall& call, fa_family rival);
bool by_keys_backward_pays(const BackwardCall& call, fa_family rival);
// Whether the call can have a backward pass, and one of its passes might take such a mask.
bool may_train_under_mask(const Call& call);

void plan_chosen_forward(const ForwardCall& call, const Needs& needs, Plan& plan);
void plan_by_keys_forward(const ForwardCall& call, const Needs& needs, Plan& plan);
// Also the gradient of qv without indices.
void plan_chosen_backward(const BackwardCall& call, const Needs& needs, Plan& plan);

void plan_by_keys_backward(const BackwardCall& call, const Needs& needs, Plan& plan);

}  // namespace fa::portable
