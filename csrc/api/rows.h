// Every kind of kernel, and the calls that it serves.
//
// A call takes the first row that fits it and pays. A row pays if it is faster than the row that
// the call would take otherwise, whose family is the `rival`.
#pragma once

#include <span>

#include "hopper/chosen/planner.h"
#include "hopper/planner.h"
#include "portable/chosen/planner.h"
#include "portable/int8/planner.h"
#include "portable/planner.h"
#include "support/mask_plans.h"

namespace fa {

struct Family {
  fa_family id;
  int first_sm, last_sm;
  fa_family rows[2];          // whose rows its calls may take
  int most_shared_bytes = 0;  // if less than the GPU has
};

// A call that names no family gets the first that runs on its GPU.
inline constexpr int kAnyLaterSm = 9999;
inline constexpr Family kFamilies[] = {
    {FA_HOPPER, 90, 90, {FA_HOPPER, FA_PORTABLE}},
    {FA_PORTABLE, 80, kAnyLaterSm, {FA_PORTABLE}},
    {FA_PORTABLE_99K, 80, kAnyLaterSm, {FA_PORTABLE}, kSmallSharedBytes},
    {FA_TURING, 75, kAnyLaterSm, {FA_TURING}, kTuringSharedBytes},
};

template <class AnyCall>
struct Row {
  fa_family family;
  Role role;                   // of its main kernel
  unsigned elements;           // of q: a bit for each fa_element
  std::span<const int> sizes;  // the classes of head sizes
  Features features;
  Features variants;  // those of its features that have kernels of their own
  void (*plan)(const AnyCall&, const Needs&, Plan&);
  bool (*pays)(const AnyCall&, fa_family rival) = nullptr;  // null for always
  const char* when = "always";                              // the same in words
  bool optional = false;  // if a build flag left it out, the call goes on and is not refused
};

namespace rows {

inline constexpr unsigned kFp16 = 1 << FA_FP16, k16Bits = kFp16 | 1 << FA_BF16,
                          kE4m3 = 1 << FA_E4M3;
inline constexpr int kShort[] = {32, 64, 96, 128}, kShortPowers[] = {32, 64, 128},
                     kTo128[] = {64, 96, 128}, kTo256[] = {64, 96, 128, 192, 256}, kWide[] = {512},
                     kPowersTo128[] = {64, 128}, kPowersTo256[] = {64, 128, 256},
                     kPowersTo512[] = {64, 128, 256, 512}, kOnly32[] = {32}, kOnly128[] = {128},
                     kFrom128[] = {128, 256, 512};
// A kernel that reads a block mask also serves what can be turned into one.
inline constexpr Features kCache = kPages | kLeftPad, kBitmaps = kBlockMask | kMask | kIndices,
                          kAnyBias = kBias | kUnalignedBias | kMask,
                          kAllMasks = kAnyBias | kBlockMask,
                          kDecodes = (kModifiers & ~kDropout) | kCache,
                          kGeneralDecodes = kDecodes | kAnyBias | kUnalignedCache,
                          kWidens = kCache | kFp8Cache | kInvariance;

// clang-format off
inline constexpr Row<ForwardCall> kForward[] = {
    {FA_PORTABLE, Role::kByKeysForward, k16Bits, kOnly128, kIndices | kCache, 0,
     portable::plan_by_keys_forward, portable::by_keys_forward_pays, "many queries name each block of keys"},
    {FA_HOPPER, Role::kChosenLatentForward, k16Bits, kWide, kIndices | kQv | kCache | kFp8Cache | kInvariance, 0,
     hopper::plan_latent_forward, hopper::latent_forward_pays, "indices, with qv or k as v"},
    {FA_HOPPER, Role::kChosenBlocksForward, k16Bits, kPowersTo128, kIndices | kCache, 0,
     hopper::plan_blocks_forward, hopper::blocks_forward_pays, "a few blocks of 64 or 128 keys"},
    {FA_PORTABLE, Role::kChosenForward, k16Bits, kFrom128,
     kIndices | kModifiers | kCache | kFp8Cache | kUnalignedCache | kQv | kInvariance, 0,
     portable::plan_chosen_forward, portable::gathering_pays, "few keys are named"},
    {FA_PORTABLE, Role::kDecode, k16Bits, kTo256, kDecodes, 0,
     portable::plan_decode, portable::has_few_queries, "a few queries"},
    {FA_PORTABLE, Role::kFp8Decode, k16Bits, kPowersTo256, kDecodes | kFp8Cache, 0,
     portable::plan_decode, portable::has_few_queries, "a few queries"},
    {FA_PORTABLE, Role::kGeneralDecode, k16Bits, kPowersTo256, kGeneralDecodes, 0,
     portable::plan_decode, portable::general_decode_pays, "a few queries"},
    {FA_PORTABLE, Role::kGeneralFp8Decode, k16Bits, kPowersTo256, kGeneralDecodes | kFp8Cache, 0,
     portable::plan_decode, portable::general_decode_pays, "a few queries"},
    {FA_PORTABLE, Role::kShortForward, k16Bits, kShort, kModifiers | kCache, 0,
     portable::plan_short_forward, portable::short_forward_pays, "short sequences", true},
    {FA_HOPPER, Role::kForward, k16Bits, kTo256, kSoftcap | kCache | kInvariance, kSoftcap,
     hopper::plan_forward},
    {FA_HOPPER, Role::kForward, kE4m3, kPowersTo256, kSoftcap | kCache | kInvariance, kSoftcap,
     hopper::plan_forward},
    {FA_HOPPER, Role::kForward, k16Bits, kTo128, kAlibi | kDropout | kCache | kInvariance, kAlibi | kDropout,
     hopper::plan_forward, nullptr, "always", true},
    {FA_PORTABLE, Role::kShortMaskedForward, k16Bits, kShortPowers, kModifiers | kAnyBias | kCache, 0,
     portable::plan_short_forward, portable::short_masked_forward_pays, "short sequences", true},
    {FA_HOPPER, Role::kMaskedForward, k16Bits, kPowersTo256, kBitmaps | kPages | kInvariance, 0,
     with_block_mask<hopper::plan_forward>, hopper::masked_forward_pays, "a mask; pages only if TMA can copy them"},
    {FA_HOPPER, Role::kMaskedForward, k16Bits, kPowersTo128,
     kSoftcap | kDropout | kBias | kBitmaps | kPages | kInvariance, kSoftcap | kDropout,
     with_aligned_masks<hopper::plan_forward>, hopper::masked_forward_pays, "the same, or a bias with many queries"},
    {FA_HOPPER, Role::kWideForward, k16Bits, kWide, kQv | kCache | kInvariance, 0,
     hopper::plan_forward},
    {FA_HOPPER, Role::kWideningForward, k16Bits, kPowersTo256, kSoftcap | kWidens, 0,
     hopper::plan_forward},
    {FA_HOPPER, Role::kWideningWideForward, k16Bits, kWide, kQv | kWidens, 0,
     hopper::plan_forward},
    {FA_PORTABLE, Role::kInt8Forward, k16Bits, kPowersTo128, kAnyBias | kLeftPad, 0,
     portable::int8::plan_forward, portable::int8::pays, "8 bits are allowed, and gain", true},
    {FA_PORTABLE, Role::kForward, k16Bits, kOnly32, kCache, 0,
     portable::plan_forward, nullptr, "always", true},
    {FA_PORTABLE, Role::kForward, k16Bits, kTo256, kModifiers | kCache | kInvariance, kModifiers,
     portable::plan_forward},
    {FA_PORTABLE, Role::kMaskedForward, k16Bits, kPowersTo256,
     kModifiers | kAnyBias | kBitmaps | kCache | kInvariance, 0,
     with_block_mask<portable::plan_forward>},
    {FA_PORTABLE, Role::kWideningForward, k16Bits, kPowersTo256, kSoftcap | kWidens, 0,
     portable::plan_forward},
    {FA_PORTABLE, Role::kGeneralForward, k16Bits, kPowersTo512,
     kModifiers | kAllMasks | kCache | kFp8Cache | kUnalignedCache | kQv | kInvariance, 0,
     with_block_mask<portable::plan_forward>},
    {FA_TURING, Role::kShortForward, kFp16, kTo128, kDecodes, 0,
     portable::plan_forward, portable::has_few_queries, "a few queries"},
    {FA_TURING, Role::kForward, kFp16, kTo128, kModifiers | kCache | kInvariance, kModifiers,
     portable::plan_forward},
};

inline constexpr Row<BackwardCall> kBackward[] = {
    {FA_PORTABLE, Role::kByKeysBackward, k16Bits, kOnly128, kIndices | kLeftPad, 0,
     portable::plan_by_keys_backward, portable::by_keys_backward_pays, "many queries name each block of keys"},
    {FA_HOPPER, Role::kChosenLatentBackward, k16Bits, kWide, kIndices | kQv | kLeftPad, 0,
     hopper::plan_latent_backward, hopper::latent_backward_pays, "qv, or indices with k as v"},
    {FA_HOPPER, Role::kChosenBlocksKeys, k16Bits, kPowersTo128, kIndices | kLeftPad, 0,
     hopper::plan_blocks_backward, hopper::blocks_backward_pays, "a few blocks of 64 x 64 or more"},
    {FA_PORTABLE, Role::kChosenBackward, k16Bits, kFrom128, kIndices | kModifiers | kLeftPad | kQv, 0,
     portable::plan_chosen_backward, portable::scattering_pays, "few keys are named"},
    {FA_PORTABLE, Role::kShortBackward, k16Bits, kShort, kModifiers | kLeftPad, 0,
     portable::plan_short_backward, portable::short_backward_pays, "short sequences", true},
    {FA_PORTABLE, Role::kBackwardKeys, k16Bits, kOnly32, kLeftPad, 0,
     portable::plan_backward, portable::narrow_backward_pays, "not deterministic; on sm_90, few keys", true},
    {FA_HOPPER, Role::kBackwardKeys, k16Bits, kTo256, kSoftcap | kLeftPad, kSoftcap,
     hopper::plan_backward},
    {FA_HOPPER, Role::kBackwardKeys, k16Bits, kTo128, kAlibi | kDropout | kLeftPad, kAlibi | kDropout,
     hopper::plan_backward, nullptr, "always", true},
    {FA_PORTABLE, Role::kShortMaskedBackward, k16Bits, kShortPowers, kModifiers | kAnyBias | kLeftPad, 0,
     portable::plan_short_backward, portable::short_masked_backward_pays, "short sequences", true},
    {FA_HOPPER, Role::kMaskedKeys, k16Bits, kPowersTo256, kBitmaps, 0,
     with_block_mask<hopper::plan_walk_backward>, hopper::masked_backward_pays, "a mask"},
    {FA_HOPPER, Role::kMaskedKeys, k16Bits, kPowersTo128, kSoftcap | kDropout | kBias | kBitmaps, kSoftcap | kDropout,
     with_aligned_masks<hopper::plan_walk_backward>, hopper::masked_backward_pays, "a mask or a bias"},
    {FA_HOPPER, Role::kWideDk, k16Bits, kWide, kLeftPad, 0,
     hopper::plan_walk_backward},
    {FA_PORTABLE, Role::kBackwardKeys, k16Bits, kTo256, kModifiers | kLeftPad, kModifiers,
     portable::plan_backward},
    {FA_PORTABLE, Role::kMaskedKeys, k16Bits, kPowersTo256, kModifiers | kAnyBias | kBitmaps | kLeftPad, 0,
     with_block_mask<portable::plan_backward>},
    {FA_PORTABLE, Role::kGeneralKeys, k16Bits, kWide, kModifiers | kAllMasks | kLeftPad, 0,
     with_block_mask<portable::plan_general_backward>},
    {FA_TURING, Role::kBackwardKeys, kFp16, kTo128, kModifiers | kLeftPad, kModifiers,
     portable::plan_backward},
};
// clang-format on

}  // namespace rows
}  // namespace fa
