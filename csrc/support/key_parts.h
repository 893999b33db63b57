// Into how many jobs the backward splits the work on one tile of keys. See shared/query_parts.cuh.
#pragma once

#include "plan/plan.h"

namespace fa {

struct KeyParts {
  int group = 1;    // of each GQA group; it divides the group
  int queries = 1;  // of each sequence

  int count() const { return group * queries; }
};

// What a kernel for dK and dV allows.
struct KeySplitting {
  bool queries = false;    // whether it can take a part of them
  bool beside_dq = false;  // whether the kernel for dQ takes the SMs that it leaves idle
  bool each_head = false;  // whether a job must have only one
};

// The parts with which this kernel is estimated to end soonest.
KeyParts key_parts(const BackwardCall& call, const Entry& kernel, const KeySplitting& splitting);

}  // namespace fa
