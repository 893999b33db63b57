// What is known of a GPU, and launching on it.
#pragma once

#include <initializer_list>

#include "host/registry.h"

namespace fa {

struct Device {
  int index;
  int sm;  // 90 for compute capability 9.0
  int multiprocessors, shared_bytes_per_block;
  bool overlaps_launches;
};

const Device& find_device(int64_t index);

// Makes a device current for its own lifetime, and launches kernels on one of its streams.
class Launcher {
 public:
  Launcher(const Device& device, void* stream);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  // With `overlap`, the kernel may start before the previous one ends, if it was compiled to wait.
  void launch(const Entry& kernel, int blocks, std::initializer_list<const void*> arguments,
              bool overlap = true) const;
  void zero(void* start, int64_t bytes) const;

 private:
  const Device& device_;
  void* stream_;
  int previous_;
};

}  // namespace fa
