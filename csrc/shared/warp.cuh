// Lanes, warps, and the few scalar instructions that need PTX.
#pragma once

#include "shared/params.h"

#define FA_UNROLL _Pragma("unroll")
#define FA_ROLLED _Pragma("unroll 1")

namespace fa {

inline constexpr unsigned kAllLanes = 0xffffffff;

FA_DEVICE float infinity() { return __int_as_float(0x7f800000); }
FA_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }
FA_DEVICE int lane() { return threadIdx.x % 32; }

// Tells the compiler that all lanes hold the same value, so that it can use uniform registers.
FA_DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
FA_DEVICE int warp() { return uniform(threadIdx.x / 32); }

// Hides a value's origin, so that what follows from it is not computed ahead and kept in registers.
FA_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

FA_DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }

// Reductions over each group of Lanes adjacent lanes.
template <int Lanes, class Number>
FA_DEVICE Number sum_lanes(Number x) {
  FA_UNROLL for (int step = 1; step < Lanes; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

// The sum over this lane and those before it.
FA_DEVICE int sum_through_lane(int x) {
  FA_UNROLL for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_up_sync(kAllLanes, x, step);
    if (lane() >= step) x += before;
  }
  return x;
}

template <int Lanes, class Number>
FA_DEVICE Number max_lanes(Number x) {
  FA_UNROLL for (int step = 1; step < Lanes; step *= 2) {
    x = max(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

// Unlike fminf, this does not hide a NaN.
FA_DEVICE float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ < 800
  return a > b || b != b ? b : a;
#else
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#endif
}

FA_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FA_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Programmatic dependent launch (PDL): from sm_90, a kernel may start while the one before it still
// runs. It must then wait before it touches memory. The host uses PDL only for kernels that were
// compiled with this wait.
FA_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FA_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FA_DEVICE void pdl_wait_and_launch() {
  pdl_wait();
  pdl_launch_dependents();
}

}  // namespace fa
