// Tile sizes of the Turing kernels. An SM has 64 KB of shared memory, which it reads at half of
// Ampere's rate. The sizes follow from those limits; they have not been timed on a Turing GPU.
#pragma once

#include "portable/tiles.h"

namespace fa::turing {

using portable::BackwardTile;
using portable::ForwardTile;

inline constexpr int kSharedBytes = 64 * 1024, kLargestHead = 128;

// Eight warps fill an SM's registers. A warp takes 32 rows where they fit beside Q and a tile in
// flight, so that each load of K and V feeds two products.
constexpr ForwardTile forward_tile(int dim, bool modified) {
  return {.queries = 128, .keys = 64, .warps = dim <= 64 && !modified ? 4 : 8};
}

// A few queries are bound by memory. A block is one warp, and several share an SM.
inline constexpr ForwardTile kDecodeTile{.queries = 16, .keys = 32, .warps = 1};

// The most keys that fit, since each tile of keys adds to all of dQ.
constexpr BackwardTile backward_tile(int dim) {
  constexpr BackwardTile kTiles[] = {
      {.queries = 32, .keys = 128, .warps = 8, .down = {.scores = 1, .dkv = 4, .dq = 2}},  // 64
      {.queries = 64, .keys = 64, .warps = 4, .down = {.scores = 2, .dkv = 4, .dq = 2}},   // 96
      {.queries = 32, .keys = 64, .warps = 8, .down = {.scores = 2, .dkv = 2, .dq = 2}},   // 128
  };
  return kTiles[(dim > 64) + (dim > 96)];
}

inline constexpr ForwardTile kBackwardQueriesTile{.queries = 64, .keys = 32, .warps = 4};

}  // namespace fa::turing
