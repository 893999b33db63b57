// What a planner makes: launches as plain data, and the size of their workspace. Planners are
// pure: they read only the call, the device's facts and the list of kernels.
#pragma once

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "host/registry.h"
#include "host/tensor_map.h"
#include "plan/call.h"

namespace fa {

// Hands out parts of the caller's workspace. Without one, it only adds up their sizes; but no
// part is null even then, since that would mean "absent".
class Arena {
 public:
  explicit Arena(void* base) : base_(base ? uintptr_t(base) : 256) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = base_ + bytes_;
    bytes_ += ceil_div(count * int64_t(sizeof(T)), 256) * 256;
    return reinterpret_cast<T*>(start);
  }
  int64_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  int64_t bytes_ = 0;
};

struct Launch {
  template <class Params>
  Launch(const Entry& entry, int grid, const Params& given, std::optional<MapShapes> shapes = {})
      : kernel(&entry), blocks(grid), bytes(sizeof given), maps(shapes) {
    static_assert(sizeof given <= sizeof params, "Make room for the largest parameters.");
    std::memcpy(params, &given, sizeof given);
  }

  const Entry* kernel;
  int blocks, bytes;
  char params[1536];
  std::optional<MapShapes> maps;
  bool pdl = true;  // whether it may start before the launch before it ends
};

struct Plan {
  explicit Plan(void* workspace) : arena(workspace) { launches.reserve(4); }

  // The launch that computes attention, and so names the plan.
  void add_main(const Launch& launch) {
    main = launch.kernel;
    launches.push_back(launch);
  }

  Arena arena;
  std::vector<std::pair<void*, int64_t>> zeroed;  // bytes to clear before the launches
  std::vector<Launch> launches;
  const Entry* main = nullptr;
  const char* family = nullptr;
};

void run(const Plan& plan, const Call& call);

}  // namespace fa
