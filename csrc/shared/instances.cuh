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
  static constexpr bool kModified = Modified, kBiased = false, kMasked = false;
};

// The Hopper family has kernels of their own for ALiBi and dropout, without a softcap.
template <class V>
struct Biased : V {
  static constexpr bool kBiased = true;
};

// And for a bias or a block mask, with neither of those.
template <class V>
struct Masked : V {
  static constexpr bool kMasked = true;
};

// A kernel without a head size class, and without dynamic shared memory.
template <class T, int Threads, int Rows>
struct SupportKernel : Variant<T, 0, 0, false> {
  static constexpr int kThreads = Threads, kQueries = Rows, kKeys = 0;
  struct Storage {};
};

// Every kernel begins with this. It compiles to no instruction, but to a comment in the PTX: the
// initialiser of a Kernel, which the build copies into the library's table. So nvcc has no host
// code to compile, which would cost a quarter of its time.
template <class Config, Role kRole>
FA_DEVICE void describe_kernel() {
  using Storage = typename Config::Storage;
  static_assert(sizeof(Storage) <= 227 * 1024, "No GPU has more shared memory.");
  asm volatile(
      "// fa_kernel {.role = Role(%0), .element = fa_element(%1), .head_dim = %2, .value_dim = %3, "
      ".modified = %4, .threads = %5, .shared_bytes = %6, .queries = %7, .keys = %8, "
      ".biased = %9}"
      :
      : "n"(int(kRole)), "n"(int(kElementId<typename Config::Element>)), "n"(Config::kHeadDim),
        "n"(Config::kValueDim), "n"(int(Config::kModified)), "n"(Config::kThreads),
        "n"(std::is_empty_v<Storage> ? 0 : int(sizeof(Storage))), "n"(Config::kQueries),
        "n"(Config::kKeys), "n"(int(Config::kBiased)));
}

// Naming a kernel in host code makes nvcc compile it. That code itself is never built or run.
template <class Function>
void instantiate(Function*) {}

template <class Storage>
FA_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Storage*>(shared_bytes);
}

#ifdef FA_HEAD_DIM
// Whether this compilation adds Biased<V> to the variant V.
template <class V>
inline constexpr bool kHasBiased =
    FA_BIASED && !V::kModified && !V::kBiased && sizeof(typename V::Element) == 2;

// Calls Kernels<Variant>::add() for each variant of this compilation.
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
