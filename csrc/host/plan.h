// What a planner makes: launches as plain data, and the size of their workspace.
#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "host/call.h"
#include "host/tensor_map.h"

namespace fa {

// Hands out parts of the caller's workspace. Without one, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(void* base) : base_(uintptr_t(base)) {}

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
  const Entry* kernel;
  int blocks;
  std::variant<int*, ForwardParams, AppendParams, SplitParams, BackwardParams, ConvertParams,
               BiasGradientParams>
      params;
  std::optional<MapShapes> maps = std::nullopt;
  bool pdl = true;  // whether it may start before the launch before it ends
  std::optional<MapShape> bias_map = std::nullopt;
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

// Why a family does not serve a call; null if it does. A planner that refuses leaves the plan as it
// was. Planners are pure: they read only the call, the device's facts and the list of kernels.
using Refusal = const char*;

void run(const Plan& plan, const Call& call);

}  // namespace fa
