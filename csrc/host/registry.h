// The kernels that this build holds.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "shared/kernel.h"

namespace fa {

inline constexpr int kMaxDevices = 64;

struct Entry : Kernel {
  enum State : uint8_t { kUnloaded, kLoaded, kWaitsForPrevious };

  explicit Entry(const Kernel& kernel);

  std::string name;
  mutable std::atomic<State> state[kMaxDevices] = {};
};

// What a call needs of a kernel.
struct Needs {
  fa_element element;
  int dim_class;      // the smallest head size class that holds both sizes
  bool narrow_value;  // V fits the 128 columns of the 192/128 kernels
  bool modified;
  int shared_bytes;   // at most
  bool tall = false;  // prefer a tile of more than 128 queries
};

std::string kernel_names();

// Throws FA_NOT_BUILT if a build flag left out what this call needs.
void require_built(const fa_attention& call, const Needs& needs, bool backward);

// Of the kernels that meet the needs, the one with the largest tiles; null if there is none.
const Entry* try_kernel(Role role, const Needs& needs);
const Entry& find_kernel(Role role, const Needs& needs);
const Entry& support_kernel(Role role, fa_element element);

}  // namespace fa
