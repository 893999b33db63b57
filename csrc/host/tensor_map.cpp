#include "host/tensor_map.h"

#include <cstring>

#include "host/driver.h"

namespace fa {
namespace {

TensorMap make_map(const Tensor& tensor, uint32_t element_bytes, uint32_t heads, uint32_t width,
                   uint32_t box_rows, uint32_t box_heads) {
  const uint64_t extents[] = {width, kMapExtent, heads, kMapExtent, kMapExtent};
  const uint64_t strides[] = {uint64_t(tensor.row_stride), uint64_t(tensor.head_stride), 16,
                              uint64_t{16} * kMapExtent};
  const uint32_t box[] = {128 / element_bytes, box_rows, box_heads, 1, 1},
                 steps[] = {1, 1, 1, 1, 1};
  // The driver insists on the alignment, which MinGW does not give to a returned value.
  alignas(128) char encoded[sizeof(TensorMap)];
  cu::check(cu::driver().cuTensorMapEncodeTiled(
                encoded, element_bytes == 1 ? cu::kUint8 : cu::kUint16, 5, tensor.data, extents,
                strides, box, steps, cu::kInterleaveNone, cu::kSwizzle128B, cu::kL2Promotion128B,
                cu::kOobFillNone),
            "making a TMA descriptor");
  TensorMap map;
  std::memcpy(&map, encoded, sizeof map);
  return map;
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
