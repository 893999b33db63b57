// Tile sizes of the kernels for indices. All but one fit the 99 KB of a consumer GPU.
#pragma once

namespace fa::portable {

// Up to so many query rows that share their keys get tiles of their own.
inline constexpr int kFewRows = 16, kManyRows = 64;

struct ChosenForwardTile {
  int warps;
  int slices;  // warps that share 16 rows, and divide their columns
  int keys;    // of a stage
  int stages;
};

// Few rows are bound by memory, like decode: each warp streams keys of its own, and a block has
// 64 KB in flight; more is slower. Many rows share stages of about 32 KB, and two blocks fit an
// A100's SM.
constexpr ChosenForwardTile chosen_forward_tile(int rows, int dim, bool latent) {
  if (rows == kFewRows) return {.warps = dim <= 128 ? 4 : 2, .slices = 1, .keys = 16, .stages = 2};
  if (dim <= 256) return {.warps = 4, .slices = 1, .keys = dim <= 128 ? 64 : 32, .stages = 2};
  return {.warps = 8, .slices = 2, .keys = latent ? 32 : 16, .stages = 2};
}

struct ChosenBackwardTile {
  int warps, keys;
  int blocks;  // for which an SM must have registers
};

// A tile of keys costs one atomic addition for each column, whatever the rows. So shared memory
// goes to Q and dO first, and the keys get what is left.
constexpr ChosenBackwardTile chosen_backward_tile(int rows, int dim) {
  if (rows == kFewRows) return {.warps = 4, .keys = dim <= 128 ? 64 : 32, .blocks = 2};
  return {.warps = 8, .keys = dim <= 128 ? 64 : 16, .blocks = dim <= 128 ? 2 : 1};
}

// At size 512, this many rows fit 99 KB. Latent attention also has kManyRows, for an A100's 163 KB.
inline constexpr int kWideBackwardRows = 32;

// From the keys' side, a warp takes 32 rows, so that each load of K and V feeds two products.
inline constexpr int kByKeysWarps = 4, kByKeysRows = 32, kByKeysStage = 64, kByKeysSize = 128;

}  // namespace fa::portable
