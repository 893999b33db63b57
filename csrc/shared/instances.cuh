// Instantiates a kernel file for the head size, element types and variants that the build asks for.
#pragma once

#include "shared/fragment.cuh"
#include "shared/kernel.h"

namespace fa {

template <class T>
inline constexpr fa_element kElementId = std::is_same_v<T, bf16>   ? FA_BF16
                                         : std::is_same_v<T, fp16> ? FA_FP16
                                                                   : FA_E4M3;

// What every attention kernel is specialised on.
template <class T, int HeadDim, int ValueDim, bool Modified>
struct Variant {
  using Element = T;
  static constexpr int kHeadDim = HeadDim, kValueDim = ValueDim;
  static constexpr bool kModified = Modified;
};

template <class Config, class Function>
bool add_kernel(Role role, Function* function) {
  static_assert(sizeof(typename Config::Storage) <= 227 * 1024, "No GPU has more shared memory.");
  return register_kernel(Kernel{.role = role,
                                .function = reinterpret_cast<const void*>(function),
                                .element = kElementId<typename Config::Element>,
                                .head_dim = Config::kHeadDim,
                                .value_dim = Config::kValueDim,
                                .modified = Config::kModified,
                                .threads = Config::kThreads,
                                .shared_bytes = int(sizeof(typename Config::Storage)),
                                .queries = Config::kQueries,
                                .keys = Config::kKeys});
}

template <class Storage>
FA_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

#ifdef FA_HEAD_DIM
// Calls Kernels<Variant>::add() for each variant of this compilation. Both functions are static:
// their bodies differ between compilations, and the linker would keep only one.
template <template <class> class Kernels, class... Elements>
static bool add_variants_of() {
  (Kernels<Variant<Elements, FA_HEAD_DIM, FA_VALUE_DIM, false>>::add(), ...);
#if FA_MODIFIED
  (Kernels<Variant<Elements, FA_HEAD_DIM, FA_VALUE_DIM, true>>::add(), ...);
#endif
  return true;
}

template <template <class> class Kernels>
static bool add_variants() {
#ifdef FA_WITH_BF16
  add_variants_of<Kernels, bf16>();
#endif
#ifdef FA_WITH_FP16
  add_variants_of<Kernels, fp16>();
#endif
#ifdef FA_WITH_E4M3
  add_variants_of<Kernels, e4m3>();
#endif
  return true;
}
#endif

}  // namespace fa
