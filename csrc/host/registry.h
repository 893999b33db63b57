// Finds the kernels that this build holds, and tells why one is missing.
#pragma once

#include <string>

#include "host/gpu_code.h"

namespace fa {

struct Entry : Kernel {
  std::string name;
  int index;  // in GpuCode::kernels
};

// What a call needs of a kernel.
struct Needs {
  fa_element element;
  int dim_class;      // the smallest head size class that holds both sizes
  bool narrow_value;  // V fits the 128 columns of the 192/128 kernels
  bool modified;
  int shared_bytes;  // at most
  int queries = 0;   // the rows of the preferred tile
  bool biased = false;
  bool latent = false;  // V is wider than K, and has a product with qv
};

// For the kernels that have no modified variants, and only sizes that are powers of two.
Needs coarse(Needs needs);

std::string kernel_names();

// Of the kernels that meet the needs, the one with the largest tiles; null if there is none.
const Entry* try_kernel(Role role, const Needs& needs);
// The same, but throws: FA_NOT_BUILT with the flag that left the kernel out, or else FA_NO_CODE.
const Entry& find_kernel(Role role, const Needs& needs);
// Whether the build has such a kernel, or would have it but for a flag. A call then belongs to this
// family, and is refused rather than handed to a slower one.
bool is_targeted(Role role, const Needs& needs);
const Entry& support_kernel(Role role, fa_element element = FA_BF16);

}  // namespace fa
