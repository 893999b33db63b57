// How a kernel file tells the host what it holds. A file that is not built is simply absent.
#pragma once

#include "flash_attn.h"

namespace fa {

enum class Role {
  kPortableForward,
  kPortableDecode,
  kPortableBackwardKeys,  // dK and dV; adds up dQ too if the scratch has room for it
  kPortableBackwardQueries,
  kHopperForward,
  kHopperTranspose,
  kHopperBackwardFused,  // dK, dV and dQ
  kHopperBackwardKeys,
  kHopperBackwardQueries,
  kZeroCounter,
  kAppend,
  kMerge,
  kBackwardPrepare,
  kConvert,
};

struct Kernel {
  Role role;
  const void* function;
  fa_element element;
  int head_dim, value_dim;  // the size class; 0 for a kernel that serves all
  bool modified;            // applies softcap; in the portable family, ALiBi and dropout too
  int threads, shared_bytes;
  int queries, keys;  // of one tile
};

// Called by static initialisers. Returns true.
bool register_kernel(const Kernel& kernel);

// The shared memory that a block can have on every supported GPU.
inline constexpr int kSmallSharedBytes = 99 * 1024;

}  // namespace fa
