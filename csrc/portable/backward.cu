// The instances of the portable backward.
#include "portable/backward_keys.cuh"
#include "portable/backward_queries.cuh"
#include "portable/backward_short.cuh"
#include "portable/short_tiles.cuh"

namespace fa::portable {

template <class V, int Rows>
struct ShortBackward {
  static void add() { instantiate(backward_short<BackwardShort<V, Rows>>); }
};

template <class V>
struct BackwardKernels {
  static void add() {
    add_short_kernels<ShortBackward, V>();
    using Small = BackwardKeys<V, true>;
    using Large = BackwardKeys<V, false>;
    static_assert(sizeof(typename Small::Storage) <= kSmallSharedBytes, "A small tile fits 99 KB.");
    instantiate(backward_keys<Small>);
    instantiate(backward_keys<Large>);
    // One dQ kernel is enough: the modified one serves plain scores too.
    if constexpr (V::kModified == bool(FA_MODIFIED)) {
      using Queries = BackwardQueries<V>;
      instantiate(backward_queries<Queries>);
    }
  }
};

static const bool kAdded = add_variants<BackwardKernels>();

}  // namespace fa::portable
