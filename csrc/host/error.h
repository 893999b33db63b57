// Failures travel as exceptions up to api.cpp, and no further.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "flash_attn.h"

namespace fa {

struct Failure {
  fa_status status;
  std::string message;
};

inline void require(bool holds, const char* rule) {
  if (!holds) throw Failure{FA_INVALID, rule};
}

inline void check_cuda(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that it does not fail the next call too
  const bool no_code = error == cudaErrorNoKernelImageForDevice ||
                       error == cudaErrorUnsupportedPtxVersion ||
                       error == cudaErrorInsufficientDriver;
  if (no_code) {
    throw Failure{FA_NO_CODE, std::string("this build has no code for this GPU and driver (") +
                                  cudaGetErrorName(error) + ")"};
  }
  throw Failure{FA_CUDA_ERROR,
                std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(error)};
}

}  // namespace fa
