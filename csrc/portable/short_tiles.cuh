// The instances of the kernels for short sequences.
#pragma once

#include "portable/tiles.h"
#include "shared/instances.cuh"

namespace fa::portable {

// Size 32 is compiled with size 64.
template <class V>
using Narrow = Variant<V::kFamily, typename V::Element, 32, 32, 0>;

// Calls Kernel<Variant, rows>::add() for each tile.
template <template <class, int> class Kernel, class V>
void add_short_kernels() {
  if constexpr (has_short_tiles(V::kHeadDim) && !kHas<V, kModifiers>) {
    Kernel<V, 16>::add();
    Kernel<V, 32>::add();
    Kernel<V, 64>::add();
    if constexpr (V::kHeadDim == 64) {
      add_short_kernels<Kernel, With<Narrow<V>, V::kFeatures>>();
    }
  }
}

}  // namespace fa::portable
