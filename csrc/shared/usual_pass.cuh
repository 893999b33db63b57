// Finding a sequence and its band takes dozens of branches on features that few calls have. A warp
// that runs alone spends about a microsecond on them, which counts where its first load must wait.
#pragma once

#include "shared/warp.cuh"

namespace fa {

// Returns visit(p), which is compiled a second time for calls without those features.
template <class Visit>
FA_DEVICE auto with_usual_pass(const Pass& p, Visit visit) {
  const uintptr_t rare = uintptr_t(p.queries.used) | uintptr_t(p.keys.offsets) |
                         uintptr_t(p.cache.leftpad) | uintptr_t(p.cache.batch_index) |
                         uintptr_t(p.cache.appended.offsets) | p.window.chunked;
  if (rare) [[unlikely]]
    return visit(p);
  Pass usual = p;
  usual.queries.used = usual.keys.offsets = usual.cache.leftpad = usual.cache.batch_index =
      usual.cache.appended.offsets = nullptr;
  usual.window.chunked = false;
  usual.cache.trims = true;  // which changes nothing where there is nothing to trim
  return visit(usual);
}

}  // namespace fa
