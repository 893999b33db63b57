// The small kernels around attention. They take their sizes at run time, and every build has them.
#include "shared/instances.cuh"
#include "support/append.cuh"
#include "support/merge.cuh"
#include "support/prepare_convert.cuh"

namespace fa::support {

// Unlike a memset, a kernel lets the one after it start early.
__global__ void zero_counter(int* counter) {
  pdl_launch_dependents();
  *counter = 0;
}

template <class T, class Function>
static void add(Role role, Function* function, int threads, int rows) {
  Kernel kernel{role, reinterpret_cast<const void*>(function), kElementId<T>};
  // Not designated: after a skipped field, nvcc 12.0 silently drops the remaining initialisers.
  kernel.threads = threads;
  kernel.queries = rows;
  register_kernel(kernel);
}

template <class T>
static bool add_all() {
  add<T>(Role::kZeroCounter, zero_counter, 1, 0);
  add<T>(Role::kAppend, append<T>, kAppendThreads, 1);
  if constexpr (sizeof(T) == 2) {
    add<T>(Role::kMerge, merge<T>, 32 * kMergeRows, kMergeRows);
    add<T>(Role::kBackwardPrepare, prepare<T>, kPassThreads, kStatsGranule);
    add<T>(Role::kConvert, convert<T>, kPassThreads, kStatsGranule);
  }
  return true;
}

static const bool kAdded = add_all<bf16>() && add_all<fp16>() && add_all<e4m3>();

}  // namespace fa::support
