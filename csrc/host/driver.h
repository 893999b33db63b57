// The part of the CUDA driver API that the library uses. The driver is opened at first use, so the
// library links to nothing of NVIDIA's, and building it needs no CUDA header.
// tests/stand_in/test_declarations.py compares these declarations with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fa::cu {

enum Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kUnsupportedPtxVersion = 222,
};

enum DeviceAttribute : int {
  kMultiprocessorCount = 16,
  kL2CacheSize = 38,
  kComputeCapabilityMajor = 75,
  kComputeCapabilityMinor = 76,
  kMaxSharedMemoryPerBlockOptin = 97,
};

enum FunctionAttribute : int { kPtxVersion = 5, kMaxDynamicSharedSizeBytes = 8 };
enum LaunchAttributeId : int { kClusterDimension = 4, kProgrammaticStreamSerialization = 6 };

enum TensorMapDataType : int { kUint8 = 0, kUint16 = 1, kFloat32 = 7 };
enum TensorMapInterleave : int { kInterleaveNone = 0 };
enum TensorMapSwizzle : int { kSwizzleNone = 0, kSwizzle32B, kSwizzle64B, kSwizzle128B };
enum TensorMapL2Promotion : int { kL2Promotion128B = 2, kL2Promotion256B = 3 };
enum TensorMapFloatOobFill : int { kOobFillNone = 0 };

using Device = int;
using Context = struct OpaqueContext*;
using Library = struct OpaqueLibrary*;
using Kernel = struct OpaqueKernel*;  // belongs to no context, and so serves them all

struct LaunchAttribute {
  LaunchAttributeId id;
  alignas(8) uint32_t value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3];
  uint32_t shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

// Each name is an exported symbol of every driver from 525 on, with its parameters.
#define FA_DRIVER_FUNCTIONS(X)                                                                \
  X(cuInit, unsigned)                                                                         \
  X(cuDriverGetVersion, int*)                                                                 \
  X(cuGetErrorName, Result, const char**)                                                     \
  X(cuGetErrorString, Result, const char**)                                                   \
  X(cuDeviceGetCount, int*)                                                                   \
  X(cuDeviceGet, Device*, int)                                                                \
  X(cuDeviceGetAttribute, int*, DeviceAttribute, Device)                                      \
  X(cuDevicePrimaryCtxRetain, Context*, Device)                                               \
  X(cuCtxGetDevice, Device*)                                                                  \
  X(cuCtxPushCurrent_v2, Context)                                                             \
  X(cuCtxPopCurrent_v2, Context*)                                                             \
  X(cuLibraryLoadData, Library*, const void*, int*, void**, unsigned, int*, void**, unsigned) \
  X(cuLibraryGetKernel, Kernel*, Library, const char*)                                        \
  X(cuKernelGetAttribute, int*, FunctionAttribute, Kernel, Device)                            \
  X(cuKernelSetAttribute, FunctionAttribute, int, Kernel, Device)                             \
  X(cuLaunchKernelEx, const LaunchConfig*, Kernel, void**, void**)                            \
  X(cuMemsetD8Async, uint64_t, unsigned char, size_t, void*)                                  \
  X(cuTensorMapEncodeTiled, void*, TensorMapDataType, uint32_t, void*, const uint64_t*,       \
    const uint64_t*, const uint32_t*, const uint32_t*, TensorMapInterleave, TensorMapSwizzle, \
    TensorMapL2Promotion, TensorMapFloatOobFill)

struct Driver {
#define FA_MEMBER(name, ...) Result (*name)(__VA_ARGS__);
  FA_DRIVER_FUNCTIONS(FA_MEMBER)
#undef FA_MEMBER
};

// Throws FA_NO_CODE if there is no driver, or if it is too old.
const Driver& driver();

// Throws a Failure unless the call succeeded. `doing` completes "CUDA failed while ...".
void check(Result result, const char* doing);

}  // namespace fa::cu
