// Offers a call to each family of kernels in turn.
#pragma once

#include "host/plan.h"

namespace fa {

Plan make_plan(const ForwardCall& call, void* workspace);
Plan make_plan(const BackwardCall& call, void* workspace);

}  // namespace fa
