// What the host knows of a kernel. Each kernel states it itself: see instances.cuh.
#pragma once

#include "flash_attn.h"

namespace fa {

// A role's name begins with the path of its source (hopper/backward.cu: "hopper_backward"), if a
// call cannot do without it. That is how a refusal finds the build flag that left the kernel out.
#define FA_ROLES(X)                                                                       \
  X(kPortableForward, "portable_forward")                                                 \
  X(kPortableShort, "portable_forward_short")                                             \
  X(kPortableDecode, "portable_decode")                                                   \
  X(kPortableBackwardKeys, "portable_backward_keys") /* dK, dV, and dQ if it has a sum */ \
  X(kPortableBackwardQueries, "portable_backward_queries")                                \
  X(kPortableBackwardShort, "portable_backward_short")                                    \
  X(kPortableFp8Decode, "portable_fp8_decode")                                            \
  X(kPortableGeneralForward, "portable_general_forward")                                  \
  X(kPortableGeneralQueries, "portable_general_backward_queries")                         \
  X(kPortableGeneralKeys, "portable_general_backward_keys")                               \
  X(kPortableBiasGradient, "portable_bias_gradient")                                      \
  X(kHopperForward, "hopper_forward")                                                     \
  X(kHopperTranspose, "hopper_transpose")                                                 \
  X(kHopperBackwardFused, "hopper_backward_fused") /* dK, dV and dQ */                    \
  X(kHopperBackwardKeys, "hopper_backward_keys")                                          \
  X(kHopperBackwardQueries, "hopper_backward_queries")                                    \
  X(kHopperMaskedForward, "hopper_masked_forward")                                        \
  X(kHopperMaskedQueries, "hopper_masked_backward_queries")                               \
  X(kHopperMaskedKeys, "hopper_masked_backward_keys")                                     \
  X(kHopperWideForward, "hopper_wide_forward")                                            \
  X(kHopperWideDq, "hopper_wide_backward_dq")                                             \
  X(kHopperWideDk, "hopper_wide_backward_dk")                                             \
  X(kHopperWideDv, "hopper_wide_backward_dv")                                             \
  X(kTuringForward, "turing_forward")                                                     \
  X(kTuringDecode, "turing_forward_decode")                                               \
  X(kTuringBackwardKeys, "turing_backward_keys")                                          \
  X(kTuringBackwardQueries, "turing_backward_queries")                                    \
  X(kZeroCounter, "zero_counter")                                                         \
  X(kAppend, "append")                                                                    \
  X(kSplit, "split")                                                                      \
  X(kMerge, "merge")                                                                      \
  X(kBackwardPrepare, "backward_prepare")                                                 \
  X(kConvert, "convert")

#define FA_ROLE(role, name) role,
enum class Role { FA_ROLES(FA_ROLE) };
#undef FA_ROLE

struct Kernel {
  Role role;
  fa_element element;
  int head_dim, value_dim;  // the size class; 0 for a kernel that serves all
  bool modified;            // applies softcap; in the portable family, ALiBi and dropout too
  int threads, shared_bytes;
  int queries, keys;  // of one tile
  bool biased;        // applies ALiBi and dropout, in the Hopper family
};

// The shared memory that a block can have on every supported GPU.
inline constexpr int kSmallSharedBytes = 99 * 1024;

}  // namespace fa
