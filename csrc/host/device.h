// What is known of a GPU.
#pragma once

#include <cstdint>

#include "host/driver.h"

namespace fa {

inline constexpr int kMaxDevices = 64;

struct Device {
  int index;
  cu::Device handle;
  int sm;  // 90 for compute capability 9.0
  int multiprocessors, shared_bytes_per_block, l2_bytes;
  bool has_pdl;  // whether the driver can capture a programmatic dependent launch in a graph
};

const Device& find_device(int64_t index);

}  // namespace fa
