// The parameters of the kernels around attention.
#pragma once

#include "shared/params.h"

namespace fa {

struct AppendParams {
  Pass pass;
  Schedule keys, queries;
  NewRows new_rows;
  Tensor rotated_q;
  bool fp8_cache;
  Descale k_descale, v_descale;
};

struct SplitParams {
  Pass pass;
  Schedule schedule;  // of the attention kernel; its count is the most that the splits may make
  Partials partials;
  Divisor tile_keys;
  int tile_positions;
  int blocks;                          // that run at once
  int prefetched_keys, element_bytes;  // of each sequence
  int forced_parts;                    // 0 lets the kernel choose
};

// Of dK's and dV's sums, by one block of the backward's first kernel.
inline constexpr int kZeroedRows = 32;

struct Conversion {
  Schedule schedule;  // empty if the gradient has no sum
  Sum from;
  Tensor to;
  int width;
  float factor;
};

struct ConvertParams {
  Pass pass;
  Conversion gradients[3];  // dQ, dK and dV, whose blocks follow each other
  Sweep sweep;
};

// So many pieces along each axis of the scores, and in all.
struct Extents {
  Divisor heads, queries, keys;
  int count;
};

struct Coordinates {
  int sequence, head, query, key;
};

FA_ANYWHERE Coordinates unravel(int index, const Extents& extents) {
  const int row = extents.keys.divide(index), head = extents.queries.divide(row);
  const int sequence = extents.heads.divide(head);
  return {sequence, head - sequence * extents.heads.value, row - head * extents.queries.value,
          index - row * extents.keys.value};
}

struct MaskParams {
  Pass pass;
  Bias mask;  // if absent, the indices are read
  Indices indices;
  Extents blocks;  // 1 along an axis that is broadcast
  bool shared;     // by several sequences
  int members;     // query heads that get a list from each head of the mask
  int* table;      // each block's bitmap, or that it is whole or hidden
  int *by_query, *by_key, *runs;
  uint32_t* bitmaps;
};

struct AlignParams {
  Bias from;
  char* to;
  Extents vectors;
  int keys;
};

// Along each axis, one of the two extents is 1, and the other is all tiles.
struct BiasGradientParams : BackwardParams {
  Extents owned, summed;
  int parts;             // blocks that share an owned tile
  int each;              // of those takes so many summed tiles
  float* partial_tiles;  // (parts, owned), if there are several
  bool adds_parts;       // as a second launch does
};

}  // namespace fa
