// The instances of the decode kernel for an e4m3 cache under 16-bit queries.
#include "portable/decode.cuh"

namespace fa::portable {

template <class V>
struct DecodeKernels {
  static void add() { instantiate(decode<Decode<V, Fp8Products>>); }
};

static const bool kAdded = add_variants<DecodeKernels>();

}  // namespace fa::portable
