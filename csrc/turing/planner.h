// Chooses the Turing kernels of a call, and how they are launched.
#pragma once

#include "host/plan.h"

namespace fa::turing {

Refusal check_device(const Device& device);
Refusal plan_forward(const ForwardCall& call, Plan& plan);
Refusal plan_backward(const BackwardCall& call, Plan& plan);

}  // namespace fa::turing
