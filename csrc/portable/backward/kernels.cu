// The instances of the portable and Turing backward.
#include "portable/backward/keys.cuh"
#include "portable/backward/queries.cuh"
#include "portable/backward/short.cuh"
#include "portable/short_tiles.cuh"

namespace fa::portable {

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  if constexpr (V::kFamily == FA_TURING) {
    instantiate(backward_keys<BackwardKeys<V, Room::kTuring>>);
  } else {
    add_short_kernels<ShortBackward, V>();
    using Small = BackwardKeys<V, Room::kSmall>;
    static_assert(sizeof(typename Small::Storage) <= kSmallSharedBytes, "A small tile fits 99 KB.");
    instantiate(backward_keys<Small>);
    instantiate(backward_keys<BackwardKeys<V, Room::kLarge>>);
    if constexpr (V::kHeadDim == 64 && !V::kFeatures) {
      instantiate(backward_keys<BackwardKeys<Narrow<V>, Room::kSmall>>);
    }
  }
  // One dQ kernel is enough: the variant with the most features serves plain scores too.
  if constexpr (V::kFeatures == ThisUnit::kFeatures) {
    instantiate(backward_queries<BackwardQueries<V>>);
  }
});

}  // namespace fa::portable
