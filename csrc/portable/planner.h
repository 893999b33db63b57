// How the portable and Turing kernels are launched. api/rows.h says which calls each planner gets.
#pragma once

#include <algorithm>

#include "plan/plan.h"

namespace fa::portable {

bool has_few_queries(const ForwardCall& call, fa_family rival);
bool general_decode_pays(const ForwardCall& call, fa_family rival);
bool short_forward_pays(const ForwardCall& call, fa_family rival);
bool short_backward_pays(const BackwardCall& call, fa_family rival);
bool short_masked_forward_pays(const ForwardCall& call, fa_family rival);
bool short_masked_backward_pays(const BackwardCall& call, fa_family rival);
bool narrow_backward_pays(const BackwardCall& call, fa_family rival);

void plan_decode(const ForwardCall& call, const Needs& needs, Plan& plan);
void plan_forward(const ForwardCall& call, const Needs& needs, Plan& plan);
void plan_short_forward(const ForwardCall& call, const Needs& needs, Plan& plan);
void plan_backward(const BackwardCall& call, const Needs& needs, Plan& plan);
void plan_short_backward(const BackwardCall& call, const Needs& needs, Plan& plan);
void plan_general_backward(const BackwardCall& call, const Needs& needs, Plan& plan);

// The blocks of a kernel that fit on one SM, as far as shared memory goes. From sm_80 on, the
// driver keeps 1 KB for each.
inline int resident_blocks(const Needs& needs, const Entry& kernel) {
  const int kept = needs.family == FA_TURING ? 0 : 1024;
  return (needs.shared_bytes + kept) / (kernel.shared_bytes + kept);
}

// The same for a forward kernel, 256 of whose threads fill the registers of an SM.
inline int resident_forward_blocks(const Needs& needs, const Entry& kernel) {
  return std::clamp(256 / kernel.threads, 1, resident_blocks(needs, kernel));
}

}  // namespace fa::portable
