// Chooses the kernels of a forward call and launches them: append, attend, merge.
#pragma once

#include "host/pass.h"

namespace fa {

class ForwardPass : public Pass {
 public:
  ForwardPass(const fa_forward_call& call, void* workspace);
  void launch() const;

 private:
  void describe_cache();
  void plan_append(const fa_append& append);
  bool decodes() const;
  void plan_decode();
  bool tall_tiles_pay() const;
  void plan_tiles();
  void plan_transposition();
  int allowed_splits(int64_t wanted) const;
  void reserve_partials(int splits);

  const fa_forward_call& call_;
  ForwardParams params_{};
  AppendParams append_{};
  const Entry* transposer_ = nullptr;  // if V is transposed ahead
  int blocks_ = 0;
  bool counts_ = false;  // whether the schedule has a counter
};

}  // namespace fa
