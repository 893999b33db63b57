// Enough of CUDA to run the kernels' integer code on the host. A block's threads are coroutines.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define FA_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __builtin_assume(condition) assert(condition)
#define asm(...)

struct Index {
  unsigned x;
};
struct float2 {
  float x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
inline Index threadIdx, blockIdx, blockDim;

namespace simt {

struct Barrier {
  int arrived = 0, generation = 0;
};

inline ucontext_t scheduler, contexts[1024];
inline Barrier block_barrier, warp_barriers[32];
inline uint64_t exchanged[1024];
inline std::function<void()> body;
inline bool finished[1024], progress;

inline void wait(Barrier& barrier, int threads) {
  progress = true;
  const int generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&contexts[threadIdx.x], &scheduler);
}

// Shows each lane the values of all 32.
template <class T, class Read>
auto across_lanes(T own, Read read) {
  std::memcpy(&exchanged[threadIdx.x], &own, sizeof own);
  wait(warp_barriers[threadIdx.x / 32], 32);
  T all[32];
  for (int i = 0; i < 32; ++i)
    std::memcpy(&all[i], &exchanged[threadIdx.x / 32 * 32 + i], sizeof own);
  wait(warp_barriers[threadIdx.x / 32], 32);
  return read(all, int(threadIdx.x % 32));
}

inline void run_block(unsigned threads, std::function<void()> kernel) {
  static char stacks[1024][1 << 15];
  body = kernel, blockDim.x = threads;
  for (unsigned t = 0; t < threads; ++t) {
    getcontext(&contexts[t]);
    contexts[t].uc_stack.ss_sp = stacks[t], contexts[t].uc_stack.ss_size = sizeof stacks[t];
    contexts[t].uc_link = &scheduler, finished[t] = false;
    makecontext(&contexts[t], [] { body(), progress = finished[threadIdx.x] = true; }, 0);
  }
  while (std::count(finished, finished + threads, false)) {
    progress = false;
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (!finished[threadIdx.x]) swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
    if (!progress) std::puts("deadlock"), std::exit(1);
  }
}

}  // namespace simt

inline void __syncthreads() { simt::wait(simt::block_barrier, blockDim.x); }
template <class T>
T __shfl_sync(unsigned, T x, int from) {
  return simt::across_lanes(x, [=](T* all, int) { return all[from]; });
}
template <class T>
T __shfl_xor_sync(unsigned, T x, int bits) {
  return simt::across_lanes(x, [=](T* all, int lane) { return all[lane ^ bits]; });
}
template <class T>
T __shfl_up_sync(unsigned, T x, int step) {
  return simt::across_lanes(
      x, [=](T* all, int lane) { return all[lane < step ? lane : lane - step]; });
}
template <class T>
T __reduce_add_sync(unsigned, T x) {
  return simt::across_lanes(x, [](T* all, int) {
    T sum = 0;
    for (int i = 0; i < 32; ++i) sum += all[i];
    return sum;
  });
}
inline unsigned __ballot_sync(unsigned mask, bool x) {
  return __reduce_add_sync(mask, unsigned{x} << threadIdx.x % 32);
}
inline bool __all_sync(unsigned mask, bool x) { return __ballot_sync(mask, x) == mask; }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __ffs(unsigned x) { return x ? std::countr_zero(x) + 1 : 0; }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
// Only templates that no property instantiates name these.
float __uint_as_float(unsigned), __ushort_as_half(unsigned short);
unsigned __ldg(const unsigned*);
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << std::min(shift, 32u) >> 32;
}
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}
