// Writes new keys and values into the cache. With rotary tables it applies RoPE to the keys on the
// way, and makes a rotated copy of the queries. A block takes one row.
#pragma once

#include <cuda_fp8.h>

#include "shared/instances.cuh"
#include "shared/schedule.cuh"

namespace fa::support {

inline constexpr int kAppendThreads = 256;

template <class T>
using Arithmetic = std::conditional_t<sizeof(T) == 1, __nv_fp8_e4m3, T>;

FA_DEVICE float table_entry(const Rotary& rotary, const void* table, int64_t index) {
  return rotary.bf16 ? float(static_cast<const bf16*>(table)[index])
                     : float(static_cast<const fp16*>(table)[index]);
}

// Copies each head of one row, rotating its first `rotated` elements by the angles of `position`.
template <class T>
FA_DEVICE void copy_row(char* to, int64_t to_stride, const char* from, int64_t from_stride,
                        int heads, int width, const Rotary& rotary, int rotated, int64_t position) {
  using Element = Arithmetic<T>;
  constexpr int kAtOnce = 16 / sizeof(T);
  struct alignas(16) Vector {
    Element x[kAtOnce];
  };
  const int vectors = width / kAtOnce, half = rotary.dim / 2;
  const int64_t angles = max(min(position, int64_t{rotary.rows - 1}), int64_t{0}) * half;
  for (int i = threadIdx.x; i < heads * vectors; i += kAppendThreads) {
    const int head = i / vectors, first = i % vectors * kAtOnce;
    const Element* source = reinterpret_cast<const Element*>(from + head * from_stride);
    Vector vector = *reinterpret_cast<const Vector*>(source + first);
    FA_UNROLL for (int j = 0; j < kAtOnce; ++j) {
      if (const int column = first + j; column < rotated) {
        const bool second = rotary.interleaved ? column % 2 : column >= half;
        const int pair = rotary.interleaved ? column / 2 : column - second * half;
        const int apart = rotary.interleaved ? 1 : half;
        const float other = second ? float(source[column - apart]) : -float(source[column + apart]);
        vector.x[j] = Element(float(vector.x[j]) * table_entry(rotary, rotary.cos, angles + pair) +
                              other * table_entry(rotary, rotary.sin, angles + pair));
      }
    }
    *reinterpret_cast<Vector*>(to + head * to_stride + first * sizeof(T)) = vector;
  }
}

// Where position `at` of a sequence lies in the cache; the page is negative if that is outside it.
FA_DEVICE PagedRow writable_place(const Problem& p, int index, int64_t at) {
  const Cache& cache = p.cache;
  if (at < 0 || at >= cache.capacity) return {-1};
  const PagedRow place =
      cache.page_table ? look_up_page(cache, index, int(at))
                       : PagedRow{cache.batch_index ? cache.batch_index[index] : index, int(at)};
  return place.page < cache.batches ? place : PagedRow{-1};
}

template <class T>
__global__ __launch_bounds__(kAppendThreads) void append(
    const __grid_constant__ AppendParams params) {
  describe_kernel<SupportKernel<T, kAppendThreads, 1>, Role::kAppend>();
  const Problem& p = params.problem;
  const Rotary& rotary = params.rotary;
  pdl_wait_and_launch();
  const bool is_key = blockIdx.x < params.keys.count;
  const Axis& axis = is_key ? p.cache.appended : p.queries;
  const Work work = find_work<1>(is_key ? params.keys : params.queries, axis, p.batch,
                                 blockIdx.x - (is_key ? 0 : params.keys.count));
  if (!work.exists || is_filler(work.sequence, p.batch)) return;
  const Span span = room(axis, work.sequence, p.batch);
  const int64_t row = work.first, used = p.keys.used[work.sequence];
  const int64_t start = rotary.positions ? rotary.positions[work.sequence] : used;

  if (!is_key) {
    return copy_row<T>(span.row(params.rotated_q, row, 0), params.rotated_q.head_stride,
                       span.row(p.q, row, 0), p.q.head_stride, p.heads, p.head_dim, rotary,
                       rotary.dim, start + rotary.moves_queries * row);
  }
  const PagedRow place = writable_place(p, work.sequence, used + row);
  if (place.page < 0) return;
  copy_row<T>(p.k.at(place.page, place.row, 0), p.k.head_stride, span.row(params.k, row, 0),
              params.k.head_stride, p.kv_heads, p.head_dim, rotary, rotary.dim, start + row);
  copy_row<T>(p.v.at(place.page, place.row, 0), p.v.head_stride, span.row(params.v, row, 0),
              params.v.head_stride, p.kv_heads, p.value_dim, rotary, 0, 0);
}

}  // namespace fa::support
