#include "host/tensor_map.h"

#include <cuda.h>

#include <cstring>

#include "host/error.h"

namespace fa {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Asking the runtime for it spares the library a link to the driver.
Encode find_encoder() {
  void* function = nullptr;
  const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 13000
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check_cuda(function ? error : cudaErrorInsufficientDriver,
             "looking for the driver's TMA support");
  return reinterpret_cast<Encode>(function);
}

TensorMap make_map(const Tensor& tensor, uint32_t element_bytes, uint32_t heads, uint32_t width,
                   uint32_t box_rows, uint32_t box_heads) {
  static const Encode encode = find_encoder();
  const cuuint64_t extents[] = {width, kMapExtent, heads, kMapExtent, kMapExtent};
  const cuuint64_t strides[] = {cuuint64_t(tensor.row_stride), cuuint64_t(tensor.head_stride), 16,
                                cuuint64_t{16} * kMapExtent};
  const cuuint32_t box[] = {128 / element_bytes, box_rows, box_heads, 1, 1},
                   steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult result = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
      tensor.data, extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw Failure{FA_CUDA_ERROR,
                  "the driver refused a TMA descriptor, with error " + std::to_string(result)};
  }
  TensorMap copy;
  std::memcpy(&copy, &map, sizeof copy);
  return copy;
}

}  // namespace

TensorMaps make_tensor_maps(const Problem& p, int element_bytes, Boxes boxes, const Tensor& out) {
  const auto keys = [&](const Tensor& tensor, uint32_t width) {
    return make_map(tensor, element_bytes, p.kv_heads, width, boxes.keys, 1);
  };
  return {make_map(p.q, element_bytes, p.heads, p.head_dim, boxes.positions, boxes.heads),
          keys(p.k, p.head_dim), keys(p.v, p.value_dim),
          make_map(out, 2, p.heads, p.value_dim, boxes.positions, boxes.heads)};
}

TensorMap make_transposed_map(const Tensor& values, int kv_heads, int dim) {
  return make_map(values, 1, kv_heads, kTransposedKeys, dim, 1);
}

}  // namespace fa
