// The instances of the decode kernel for a cache of Q's type.
#include "portable/decode.cuh"

namespace fa::portable {

template <class V>
struct DecodeKernels {
  static void add() { instantiate(decode<Decode<V, PlainProducts>>); }
};

static const bool kAdded = add_variants<DecodeKernels>();

}  // namespace fa::portable
