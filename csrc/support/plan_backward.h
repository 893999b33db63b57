// The steps around every family's backward kernels. A first kernel prepares the statistics, and
// a last one converts the gradients that blocks have added up in fp32.
#pragma once

#include "plan/plan.h"
#include "support/key_parts.h"

namespace fa {

// What the kernel for dK and dV leaves in fp32 sums.
struct Sums {
  bool dq;
  KeyParts parts;        // several must add up dK and dV
  bool vectors = false;  // as in Sum
};

BackwardParams backward_params(const BackwardCall& call);

// For a kernel that takes all queries of its heads.
int group_parts(const BackwardCall& call, const Entry& keys_kernel);

Schedule key_schedule(const BackwardCall& call, const Entry& keys_kernel, const KeyParts& parts);

// Lays out the scratch in `params`, and launches the kernel that fills it.
void plan_preparation(const BackwardCall& call, const Entry& keys_kernel, const Sums& sums,
                      BackwardParams& params, Plan& plan);
void plan_conversions(const BackwardCall& call, const BackwardParams& params, Plan& plan);

}  // namespace fa
