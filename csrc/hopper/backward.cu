// The instances of the Hopper backward.
#include "hopper/backward_queries.cuh"
#include "hopper/keys_consumer.cuh"
#include "hopper/wide_keys_consumers.cuh"

namespace fa::hopper {

template <class V>
struct BackwardKernels {
  static void add() {
    constexpr bool kWide = V::kHeadDim > 128;
    using Keys = std::conditional_t<kWide, BackwardWideKeys<V>, BackwardKeys<V, false>>;
    instantiate(backward_queries<BackwardQueries<V>>);
    instantiate(backward_keys<Keys>);
    // Fused at size 64, the tile has 128 queries and no register for ALiBi or dropout.
    constexpr bool kFuses = !kWide && !V::kModified && !(V::kBiased && V::kHeadDim <= 64);
    if constexpr (kFuses) instantiate(backward_keys<BackwardKeys<V, true>>);
    if constexpr (kHasBiased<V>) BackwardKernels<Biased<V>>::add();
  }
};

static const bool kAdded = add_variants<BackwardKernels>();

}  // namespace fa::hopper
