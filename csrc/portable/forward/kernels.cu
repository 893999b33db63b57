// The instances of the portable and Turing forward without a block mask.
#include <bit>

#include "portable/forward/forward.cuh"
#include "portable/short_tiles.cuh"

namespace fa::portable {

template <class V>
struct OverFp8Cache : V {
  static constexpr Features kFeatures = kFp8Cache;
};

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  if constexpr (V::kFamily == FA_TURING) {
    instantiate(forward<Forward<V, Room::kTuring>>);
    if constexpr (!kHas<V, kModifiers>) instantiate(forward<Forward<V, Room::kTuring, 16>>);
  } else {
    add_short_kernels<ShortForward, V>();
    using Large = Forward<V, Room::kLarge>;
    instantiate(forward<Large>);
    if constexpr (sizeof(typename Large::Storage) > kSmallSharedBytes) {
      instantiate(forward<Forward<V, Room::kSmall>>);
    }
    if constexpr (V::kHeadDim == 64 && !V::kFeatures) {
      instantiate(forward<Forward<Narrow<V>, Room::kLarge>>);
    }
    if constexpr (!V::kFeatures && std::has_single_bit(unsigned{V::kHeadDim})) {
      instantiate(forward<Forward<OverFp8Cache<V>, Room::kSmall>>);
    }
  }
});

}  // namespace fa::portable
