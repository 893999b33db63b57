// The instances of the Hopper backward.
#include "hopper/backward_queries.cuh"
#include "hopper/keys_consumer.cuh"
#include "hopper/wide_keys_consumers.cuh"

namespace fa::hopper {

template <class V>
struct BackwardKernels {
  static void add() {
    constexpr bool kWide = V::kHeadDim > 128;
    using Queries = BackwardQueries<V>;
    using Keys = std::conditional_t<kWide, BackwardWideKeys<V>, BackwardKeys<V, false>>;
    instantiate(backward_queries<Queries>);
    instantiate(backward_keys<Keys>);
    if constexpr (!kWide && !V::kModified) {
      using Fused = BackwardKeys<V, true>;
      instantiate(backward_keys<Fused>);
    }
  }
};

static const bool kAdded = add_variants<BackwardKernels>();

}  // namespace fa::hopper
