// What the host knows of a kernel. Each kernel states it itself: see instances.cuh.
#pragma once

#include "flash_attn.h"
#include "shared/features.h"

namespace fa {

// What a kernel does within its family. If a call cannot do without it, the name begins with that
// of its Source in flash_attn_dist/kernels.py: so a refusal finds the flag that left it out.
#define FA_ROLES(X)                                                      \
  X(kForward, "forward")                                                 \
  X(kShortForward, "forward_short")                                      \
  X(kWideningForward, "forward_fp8_cache")                               \
  X(kTranspose, "transpose")                                             \
  X(kDecode, "decode")                                                   \
  X(kFp8Decode, "fp8_decode")                                            \
  X(kGeneralDecode, "decode_general")                                    \
  X(kGeneralFp8Decode, "fp8_decode_general")                             \
  X(kBackwardKeys, "backward_keys") /* dK, dV, and dQ if it has a sum */ \
  X(kBackwardQueries, "backward_queries")                                \
  X(kFusedBackward, "backward_fused")                                    \
  X(kShortBackward, "backward_short")                                    \
  X(kMaskedForward, "masked_forward")                                    \
  X(kShortMaskedForward, "masked_forward_short")                         \
  X(kShortMaskedBackward, "masked_backward_short")                       \
  X(kMaskedQueries, "masked_backward_queries")                           \
  X(kMaskedKeys, "masked_backward_keys")                                 \
  X(kMaskedFused, "masked_backward_fused")                               \
  X(kWideForward, "wide_forward")                                        \
  X(kWideningWideForward, "wide_forward_fp8_cache")                      \
  X(kWideDq, "wide_backward_dq")                                         \
  X(kWideDk, "wide_backward_dk")                                         \
  X(kWideDv, "wide_backward_dv")                                         \
  X(kChosenLatentForward, "chosen_latent_forward")                       \
  X(kChosenLatentBackward, "chosen_latent_backward")                     \
  X(kChosenBlocksForward, "chosen_blocks_forward")                       \
  X(kChosenBlocksQueries, "chosen_blocks_backward_queries")              \
  X(kChosenBlocksKeys, "chosen_blocks_backward_keys")                    \
  X(kGeneralForward, "general_forward")                                  \
  X(kGeneralQueries, "general_backward_queries")                         \
  X(kGeneralKeys, "general_backward_keys")                               \
  X(kInt8Survey, "int8_survey")                                          \
  X(kInt8Quantise, "int8_quantise")                                      \
  X(kInt8Forward, "int8_forward")                                        \
  X(kBiasGradient, "bias_gradient")                                      \
  X(kMarkIndices, "mark_indices")                                        \
  X(kPackMask, "pack_mask")                                              \
  X(kListRuns, "list_runs")                                              \
  X(kAlignBias, "align_bias")                                            \
  X(kChosenForward, "chosen_forward")                                    \
  X(kChosenBackward, "chosen_backward")                                  \
  X(kByKeysForward, "by_keys_forward")                                   \
  X(kJoinBlocks, "by_keys_forward_join")                                 \
  X(kByKeysBackward, "by_keys_backward")                                 \
  X(kInvertIndices, "invert_indices")                                    \
  X(kConvertKeySums, "convert_key_sums")                                 \
  X(kZeroCounter, "zero_counter")                                        \
  X(kAppend, "append")                                                   \
  X(kWiden, "widen")                                                     \
  X(kSplit, "split")                                                     \
  X(kSort, "sort")                                                       \
  X(kMerge, "merge")                                                     \
  X(kBackwardPrepare, "backward_prepare")                                \
  X(kConvert, "convert")

#define FA_ROLE(role, name) role,
enum class Role { FA_ROLES(FA_ROLE) };
#undef FA_ROLE

struct Kernel {
  fa_family family;  // FA_AUTO for a support kernel
  Role role;
  fa_element element;
  int head_dim, value_dim;  // the size class; 0 for a kernel that serves all
  Features variant;         // what sets it apart from the other kernels of its role
  int threads, shared_bytes;
  int queries, keys;  // of one tile
};

// The shared memory that a block can have on every GPU from sm_80 on, and on sm_75.
inline constexpr int kSmallSharedBytes = 99 * 1024, kTuringSharedBytes = 64 * 1024;

}  // namespace fa
