// Copies keys and values of an FP8 cache to the workspace, in 16 bits and out of their pages. A
// block takes a tile of one head. Descales are left to the attention kernel, so the copy is exact.
#pragma once

#include "shared/fp8_cache.cuh"
#include "shared/instances.cuh"
#include "shared/schedule.cuh"
#include "shared/widened_keys.cuh"

namespace fa::support {

inline constexpr int kWidenThreads = 256, kWidenRows = 128;

template <class T>
__global__ __launch_bounds__(kWidenThreads,
                             4) void widen(const __grid_constant__ ForwardParams params) {
  describe_kernel<SupportKernel<T, kWidenThreads, kWidenRows>, Role::kWiden>();
#if __CUDA_ARCH__ >= 800
  constexpr int kAcross = 16, kDown = kWidenThreads / kAcross, kOwnRows = kWidenRows / kDown;
  const Pass& p = params.pass;
  pdl_wait_and_launch();
  const Work work = find_work(params.schedule, p.queries, p.batch, blockIdx.x);
  if (!work.exists) return;
  const Sequence s = find_sequence(p, work.sequence);
  const CopiedKeys copied(params, s);
  if (work.first >= copied.rows.length) return;

  const int first = work.first + threadIdx.x / kAcross;
  PagedRow places[kOwnRows];
  FA_UNROLL for (int i = 0; i < kOwnRows; ++i) {
    const int key = s.k.start + copied.keys.begin + min(first + i * kDown, copied.rows.length - 1);
    places[i] =
        p.cache.page_table ? look_up_page(p.cache, s.k.batch, key) : PagedRow{s.k.batch, key};
  }
  // A page that does not exist gives NaN keys, which spoil the rows that see them, and zero values.
  const auto copy = [&](const Tensor& to, const Tensor& from, int width, uint32_t pageless) {
    FA_ROLLED for (int column = threadIdx.x % kAcross * 8; column < width; column += 8 * kAcross) {
      uint2 x[kOwnRows];
      FA_UNROLL for (int i = 0; i < kOwnRows; ++i) {
        const auto [page, row] = places[i];
        x[i] = has_page(p.cache, page)
                   ? *reinterpret_cast<const uint2*>(from.at(page, row, work.head) + column)
                   : uint2{pageless, pageless};
      }
      FA_UNROLL for (int i = 0; i < kOwnRows; ++i) {
        if (const int row = first + i * kDown; row < copied.rows.length) {
          *reinterpret_cast<uint4*>(copied.rows.row(to, row, work.head) + 2 * column) =
              widened<T>(x[i]);
        }
      }
    }
  };
  copy(params.widened.k, p.k, p.head_dim, ~0u);
  copy(params.widened.v, p.v, p.value_dim, 0);
#endif
}

}  // namespace fa::support
