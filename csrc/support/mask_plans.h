// The launches of masks.cuh and marks.cuh, and those of a bias's gradient.
#pragma once

#include <type_traits>

#include "plan/plan.h"

namespace fa {

// Each returns the masks as they will be after its launches. Only a backward pass needs `by_key`.
Masks plan_block_mask(const Call& call, bool by_key, Plan& plan);
Masks plan_aligned_bias(const Call& call, Plan& plan);

// The indices without their repeats. The call is not packed.
Indices plan_distinct_indices(const Call& call, Plan& plan);
// The indices with each row roughly in the order of its keys, which may differ from run to run.
Indices plan_ordered_indices(const Call& call, Plan& plan);
// For a call with pages, and with indices or a bias. It follows the launches that write the output.
void plan_page_check(const Call& call, Plan& plan);

// A planner for the rows whose kernels read a block mask, but not a boolean mask or indices.
template <auto planner, class AnyCall>
void with_block_mask(const AnyCall& call, const Needs& needs, Plan& plan) {
  AnyCall lowered = call;
  if (call.has(kMask | kIndices)) {
    lowered.masks = plan_block_mask(call, std::is_same_v<AnyCall, BackwardCall>, plan);
  }
  planner(lowered, needs, plan);
}

// The same for kernels that copy a bias by TMA.
template <auto planner, class AnyCall>
void with_aligned_masks(const AnyCall& call, const Needs& needs, Plan& plan) {
  AnyCall aligned = call;
  if (call.has(kBias)) aligned.masks = plan_aligned_bias(call, plan);
  with_block_mask<planner>(aligned, needs, plan);
}

// If the call asks for it. It must follow a kernel that publishes the norms.
void plan_bias_gradient(const BackwardCall& call, const BackwardParams& params, Plan& plan);

}  // namespace fa
