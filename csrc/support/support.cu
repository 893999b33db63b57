// The small kernels around attention. They take their sizes at run time, and every build has them.
#include "shared/instances.cuh"
#include "support/append.cuh"
#include "support/marks.cuh"
#include "support/masks.cuh"
#include "support/merge.cuh"
#include "support/prepare_convert.cuh"
#include "support/sort.cuh"
#include "support/split.cuh"
#include "support/widen.cuh"

namespace fa::support {

// Unlike a memset, a kernel lets the one after it start early.
template <class T>
__global__ void zero_counter(int* counter) {
  describe_kernel<SupportKernel<T, 1, 0>, Role::kZeroCounter>();
  pdl_launch_dependents();
  *counter = 0;
}

template <class T>
static bool add_all() {
  instantiate(append<T>);
  if constexpr (!TypeOf<T>::kFp8) {
    instantiate(widen<T>);
    instantiate(merge<T>);
    instantiate(prepare<T>);
    instantiate(convert<T>);
  }
  // These know no element type, and are listed under one.
  if constexpr (std::is_same_v<T, bf16>) {
    instantiate(zero_counter<T>);
    instantiate(split<T>);
    instantiate(mark_indices<T>);
    instantiate(pack_mask<T>);
    instantiate(list_runs<T>);
    instantiate(align_bias<T>);
    instantiate(sort<T>);
  }
  return true;
}

static const bool kAdded = add_all<bf16>() && add_all<fp16>() && add_all<e4m3>();

}  // namespace fa::support
