// What the Hopper kernels for chosen keys take beyond the family's parameters.
#pragma once

#include "hopper/params.h"
#include "support/chosen/params.h"

namespace fa::hopper {

// The keys of one step. The kernels for blocks need at least so many in a block.
inline constexpr int kChosenKeys = 64;

struct ChosenForwardParams : ForwardParams {
  Indices indices;
};

struct LatentBackwardParams : BackwardParams {
  Indices indices;
  Tensor qv, dqv;
  KeySums sums;
  // If present, the rows of the indices rise, and this is the mean place of all blocks in theirs.
  // A whole row counts 2^32.
  unsigned* place;
};

struct BlocksBackwardParams : BackwardParams {
  Indices indices;
  Choosers choosers;
};

// In the kernels for blocks, so many warpgroups each take jobs of their own.
inline constexpr int kForwardTeams = 3, kBackwardTeams = 2;

}  // namespace fa::hopper
