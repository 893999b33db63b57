// What planning a forward and a backward pass have in common.
#pragma once

#include "host/launcher.h"
#include "shared/params.h"

namespace fa {

Tensor to_tensor(const fa_tensor& tensor, int element_bytes);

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

// How one axis is cut into work.
struct Tiling {
  int rows;      // of a tile
  int heads;     // units of work on the same rows
  int fold = 1;  // query heads folded into the rows
  bool reverse = false;
};

class Pass {
 public:
  fa_plan plan() const;

 protected:
  Pass(const fa_attention& call, void* workspace);

  // Whether the Hopper family can take this call, with a kernel in this role.
  bool hopper_serves(Role role) const;
  // Whether tiles differ in how much work they are.
  bool uneven() const;
  // The query heads that the Hopper kernels fold into a tile.
  int hopper_fold() const;
  // Tile slots on an axis, for all sequences and one head.
  int64_t slots(const Axis& axis, int tile_rows, int fold = 1) const;
  Schedule schedule(const Axis& axis, const Tiling& tiling) const;
  // All heads of a tile together, as they usually lie in memory.
  Schedule memory_order(const Axis& axis, int tile_rows, int heads) const;
  int persistent_blocks(const Schedule& schedule) const;

  const fa_attention& attention_;
  const Device& device_;
  Problem problem_;
  Needs needs_;
  int longest_q_, longest_k_;  // by the caller's hints
  Arena arena_;
  bool hopper_ = false;
  const Entry* main_ = nullptr;
};

int checked_count(int64_t count);

}  // namespace fa
