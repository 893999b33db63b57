// Chooses the kernels of a backward call and launches them. After a pass that prepares the
// statistics, either one kernel computes all three gradients and a last pass converts dQ, or dQ
// has a kernel of its own.
#pragma once

#include "host/pass.h"

namespace fa {

class BackwardPass : public Pass {
 public:
  BackwardPass(const fa_backward_call& call, void* workspace);
  void launch() const;

 private:
  bool fusing_pays() const;
  int group_parts() const;
  Sum reserve_sum(const Axis& axis, int heads, int width);
  void reserve_scratch();
  void launch_conversion(const Launcher& launcher, const Sum& from, const Tensor& to, bool of_keys,
                         int width, float factor) const;
  void launch_tiles(const Launcher& launcher, const Entry& kernel, bool over_queries) const;

  BackwardParams params_{};
  const Entry* queries_kernel_ = nullptr;
};

}  // namespace fa
