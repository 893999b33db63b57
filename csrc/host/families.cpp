#include "host/families.h"

#include <string>

#include "hopper/planner.h"
#include "host/error.h"
#include "portable/planner.h"
#include "turing/planner.h"

namespace fa {
namespace {

struct Family {
  fa_family id;
  const char* name;
  Refusal (*check_device)(const Device&);
  Refusal (*forward)(const ForwardCall&, Plan&);
  Refusal (*backward)(const BackwardCall&, Plan&);
};

// Fastest first. A call that names a family starts there, and what that refuses goes further down.
constexpr Family kFamilies[] = {
    {FA_HOPPER, "hopper", hopper::check_device, hopper::plan_forward, hopper::plan_backward},
    {FA_PORTABLE, "portable", portable::check_device, portable::plan_forward,
     portable::plan_backward},
    {FA_TURING, "turing", turing::check_device, turing::plan_forward, turing::plan_backward},
};

template <class AnyCall, class Planner>
Plan first_plan(const AnyCall& call, void* workspace, Planner Family::* planner) {
  const bool small = call.attention.family == FA_PORTABLE_99K;  // portable, in less shared memory
  const int64_t named = small ? int64_t{FA_PORTABLE} : call.attention.family;
  Plan plan(workspace);
  Refusal refusals[std::size(kFamilies)] = {};
  bool reached = named == FA_AUTO;
  for (const Family& family : kFamilies) {
    if (!(reached |= family.id == named)) continue;
    Refusal& refusal = refusals[&family - kFamilies] = family.check_device(call.device);
    if (refusal && family.id == named) {
      throw Failure{FA_INVALID, std::string("the ") + family.name + " kernels " + refusal +
                                    "; unset FLASH_ATTN_BACKEND"};
    }
    if (refusal || (refusal = (family.*planner)(call, plan))) continue;
    plan.family = small ? "portable-99k" : family.name;
    return plan;
  }
  std::string message = "no kernel serves this call";
  for (const Family& family : kFamilies) {
    if (const Refusal refusal = refusals[&family - kFamilies]) {
      message += std::string("; the ") + family.name + " kernels " + refusal;
    }
  }
  throw Failure{FA_INVALID, message};
}

}  // namespace

Plan make_plan(const ForwardCall& call, void* workspace) {
  return first_plan(call, workspace, &Family::forward);
}

Plan make_plan(const BackwardCall& call, void* workspace) {
  return first_plan(call, workspace, &Family::backward);
}

}  // namespace fa
