// Compiles only if host/driver.h agrees with NVIDIA's cuda.h.
#include <cuda.h>

#include <type_traits>

#include "host/driver.h"

using namespace fa::cu;

template <class A, class B>
constexpr bool kAlike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;

template <class... Ours, class... Theirs>
constexpr bool called_alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (kAlike<Ours, Theirs> && ...);
}

#define SAME_CALL(name, ...) \
  static_assert(called_alike(decltype(Driver::name){}, decltype(&::name){}));
FA_DRIVER_FUNCTIONS(SAME_CALL)

#define SAME(ours, theirs) static_assert(int(ours) == int(theirs))
SAME(kSuccess, CUDA_SUCCESS);
SAME(kInvalidValue, CUDA_ERROR_INVALID_VALUE);
SAME(kInvalidContext, CUDA_ERROR_INVALID_CONTEXT);
SAME(kNoBinaryForGpu, CUDA_ERROR_NO_BINARY_FOR_GPU);
SAME(kUnsupportedPtxVersion, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
SAME(kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(kL2CacheSize, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
SAME(kComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(kComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(kMaxSharedMemoryPerBlockOptin, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(kPtxVersion, CU_FUNC_ATTRIBUTE_PTX_VERSION);
SAME(kMaxDynamicSharedSizeBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(kClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
SAME(kProgrammaticStreamSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(kUint8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
SAME(kUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
SAME(kFloat32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
SAME(kInterleaveNone, CU_TENSOR_MAP_INTERLEAVE_NONE);
SAME(kSwizzleNone, CU_TENSOR_MAP_SWIZZLE_NONE);
SAME(kSwizzle32B, CU_TENSOR_MAP_SWIZZLE_32B);
SAME(kSwizzle64B, CU_TENSOR_MAP_SWIZZLE_64B);
SAME(kSwizzle128B, CU_TENSOR_MAP_SWIZZLE_128B);
SAME(kL2Promotion128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
SAME(kL2Promotion256B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
SAME(kOobFillNone, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

SAME(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
SAME(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
SAME(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
SAME(offsetof(LaunchConfig, block), offsetof(CUlaunchConfig, blockDimX));
SAME(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
SAME(offsetof(LaunchConfig, stream), offsetof(CUlaunchConfig, hStream));
SAME(offsetof(LaunchConfig, attributes), offsetof(CUlaunchConfig, attrs));
SAME(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
