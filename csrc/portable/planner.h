// Chooses the portable kernels of a call, and how they are launched.
#pragma once

#include "host/plan.h"

namespace fa::portable {

Refusal check_device(const Device& device);
// Whether the kernels for short sequences are the fastest. Large tiles waste more on ragged
// sequences, so those count as short up to a typical length of `ragged_keys`.
bool short_forward_pays(const ForwardCall& call, int ragged_keys);
bool short_backward_pays(const BackwardCall& call, int ragged_keys);
// If the call asks for it. It must follow a kernel for dQ that publishes its norms.
void plan_bias_gradient(const BackwardCall& call, const BackwardParams& params, Plan& plan);

Refusal plan_forward(const ForwardCall& call, Plan& plan);
Refusal plan_backward(const BackwardCall& call, Plan& plan);

}  // namespace fa::portable
