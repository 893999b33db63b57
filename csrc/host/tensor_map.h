// TMA descriptors in the form that hopper/tma.cuh explains.
#pragma once

#include "shared/params.h"

namespace fa {

// What one copy takes. It is always 128 bytes wide.
struct Boxes {
  int positions, heads;  // of Q and dO
  int keys;
};

TensorMaps make_tensor_maps(const Problem& p, int element_bytes, Boxes boxes, const Tensor& out);

// For FP8 V as hopper/transposed_values.cuh lays it out, with `dim` rows to a granule.
TensorMap make_transposed_map(const Tensor& values, int kv_heads, int dim);

}  // namespace fa
