// What the kernels for indices take beyond the common parameters.
#pragma once

#include "support/chosen/params.h"

namespace fa::portable {

// How a tile of queries finds its keys.
struct Gathering {
  Indices indices;  // absent only for the gradient of qv, whose tiles then visit their whole band
  // The heads of a GQA group alternate in the rows. Where each query has keys of its own, its rows
  // are padded to whole tiles.
  Divisor position_rows;
  bool k_is_v;
  uint64_t policy;  // in L2, of the keys that a warp streams by itself
};

struct ChosenForwardParams : ForwardParams {
  Gathering gathering;
};

// What a launch of the backward kernel does with its terms of dK and dV.
enum class Scatter { kFloats, kMeasure, kFixedPoint, kNone };

struct ChosenBackwardParams : BackwardParams {
  Gathering gathering;
  Tensor qv, dqv;
  KeySums sums;
  Scatter scatter;
};

// The result of each query over each block of keys that it names, for one round of the inverted
// index and some KV heads. Rows are ordered (KV head, query, entry, head of its group).
struct BlockResults {
  int round, first_head, heads;
  int row_bytes;
  char* out;  // normalised, in q's type; each 32 columns in the order of a fragment's lanes
  Weight* weights;
};

struct ByKeysParams : ForwardParams {
  Indices indices;
  Choosers choosers;
  BlockResults results;
  Divisor head_blocks;  // of the grid, for each KV head
};

struct ByKeysBackwardParams : BackwardParams {
  Choosers choosers;
  KeySums sums;
  Divisor shares;    // of each KV head's items
  bool whole_lists;  // so that each sum has one term
};

}  // namespace fa::portable
