// What the host hands to every family's kernels: plain data, with no CuTe, so that host files
// compile quickly. Other folders' params.h add what only their kernels take.
#pragma once

#include <cstdint>

#include "flash_attn.h"

#ifdef __CUDACC__
#define FA_DEVICE __device__ __forceinline__
#define FA_ANYWHERE __host__ __device__ __forceinline__
#else
#define FA_ANYWHERE inline
#endif

namespace fa {

// No length is larger, so a position plus a window never overflows.
inline constexpr int kMaxLength = (1 << 30) - 1024;
inline constexpr float kLog2e = 1.4426950408889634f;

template <class Integer>
FA_ANYWHERE constexpr Integer ceil_div(Integer n, int d) {
  return (n + d - 1) / d;
}

// Divides a non-negative int by one multiplication (Granlund and Montgomery).
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(int d) : value(d) {
    while ((uint64_t{1} << shift) < uint64_t(d)) ++shift;
    multiplier = uint32_t((((uint64_t{1} << shift) - d) << 32) / d + 1);
  }
  FA_ANYWHERE int divide(int n) const {
    return int((uint32_t(uint64_t(uint32_t(n)) * multiplier >> 32) + uint32_t(n)) >> shift);
  }
};

struct Tensor {
  char* data;
  int64_t batch_stride, row_stride, head_stride;  // in bytes

  FA_ANYWHERE char* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// What lies before a packed sequence, counting only the sequences that a launch takes.
struct alignas(8) Rank {
  int rows, sequences;
};

// How a tensor's row axis divides into sequences.
struct Axis {
  int rows;
  const int* offsets;  // null unless the sequences are packed
  const int* used;
  const Rank* ranks;  // of sequences -1 to batch + 1, from support/sort.cuh; null takes them all
};

struct Cache {
  int batches;  // rows of the cache, or pages
  bool trims;   // whether a sequence's keys may be other than all of its rows
  const int *leftpad, *batch_index, *page_table;
  int64_t page_table_stride;
  int capacity;  // of one sequence
  Divisor page_size;
  Axis appended;
  int k_bytes, v_bytes;  // of a row, if rows are aligned to only 4 bytes; else 0
};

struct Window {
  int left, right;  // kMaxLength where unbounded
  bool chunked, top_left;
  Divisor chunk;
};

struct Modifiers {
  float softcap;
  const float* alibi_slopes;
  int64_t alibi_batch_stride;
  const int64_t* rng_state;  // null without dropout
  uint32_t dropout_threshold;
  float dropout_gain;
};

// What a forward and a backward pass have in common.
struct Pass {
  int batch, heads, kv_heads, head_dim, value_dim;
  Divisor group;  // query heads for each KV head
  Axis queries, keys;
  Cache cache;
  Window window;
  float scale;
  Modifiers modifiers;
  Tensor q, k, v, out;
  float* lse;
};

// Strides are in bytes, and 0 on an axis that is broadcast.
struct Bias {
  char* data;
  fa_element element;
  int64_t batch_stride, head_stride, query_stride, key_stride;

  FA_ANYWHERE char* at(int batch, int head, int query, int key) const {
    return data + batch * batch_stride + head * head_stride + query * query_stride +
           key * key_stride;
  }
};

inline constexpr int kMaskBlock = 128, kRowWords = kMaskBlock / 32;  // the second, of a bitmap

struct BlockLists {
  const int* data;
  int64_t batch_stride, head_stride, block_stride;
};

struct BlockMask {
  BlockLists by_query, by_key;
  const int* runs;
  const uint32_t* bitmaps;
  int run_count, bitmap_count;
};

struct Masks {
  Bias bias;
  BlockMask blocks;
  Divisor folded_heads;  // that may share a tile of queries: a GQA group, or one
};

// fa_indices. Strides are in bytes.
struct Indices {
  const char* data;
  int64_t batch_stride, block_stride, head_stride;
  fa_element element;
  int entries;
  int query_shift, key_shift;  // the logarithms of a block's sides
};

// The order in which blocks take the tiles of one axis: see schedule.cuh.
struct Schedule {
  int count;              // of work indices; with packed sequences, some name no tile
  Divisor tile;           // rows of a tile
  int rows_per_position;  // more than one where the heads of a GQA group alternate in the rows
  Divisor heads;          // units of work that share a tile's rows
  int tail_tiles;         // about so many tiles at the end go longest first
  bool interleaves;       // split work is taken from both ends, so that prefill and decode overlap
  bool reverse;           // whether a sequence's last tile is its longest
  int* counter;           // zeroed; where persistent blocks draw indices. If null, they stride.
  bool draws_first;       // even a block's first index comes from the counter
  int draws_ahead_until;  // below this index, a block draws its next job as it starts one
  const Rank* end;        // the last of the axis's ranks, if it has them; `count` is then a bound
};

// How one sequence's keys are split. Only the device knows the lengths, so it fills these in.
struct Split {
  int parts;
  int first_row;    // of its partial results, which are ordered (part, position, head)
  int first_index;  // of its work, in the kernels that have tiles of queries
  int sequence;
};

// The sum of a part's weights is sum * exp2(max). One float, its logarithm, would lose `sum` beside
// a huge `max`.
struct alignas(8) Weight {
  float max, sum;
};

// Split-K: results over parts of the keys, which the merge kernel joins.
struct Partials {
  // For sequences -1 to batch + 1; null if nothing is split. In stream-K the decode kernel has
  // one for each share instead, for the split sequence that starts there.
  Split* splits;
  // If above 1, every sequence has so many parts, whatever its length. Then, and in stream-K,
  // `rows` has room for `longest_q` positions of each part.
  Divisor fixed_parts;
  int longest_q, rows;
  float* out;       // (rows, value_dim)
  Weight* weights;  // (rows)
};

inline constexpr int kFewestTiles = 4;  // of one part of split keys

struct Descale {
  const float* data;
  int64_t batch_stride, head_stride;
};

struct Rotary {
  const void *cos, *sin;
  fa_element element;
  bool interleaved, moves_queries;
  int rows, dim;
  const int* positions;
};

// Rows that a call appends to the cache.
struct NewRows {
  Tensor k, v;
  Rotary rotary;
};

// A 16-bit copy of keys of an FP8 cache that many queries read: see widened_keys.cuh.
struct WidenedKeys {
  Tensor k, v;
  int keys_per_query;  // for which it has room; 0 if there is no copy
  int fewest_queries;  // of a sequence that is copied
};

// L2 cache policies, as createpolicy encodes them and CuTe's CacheHintSm90 lists them.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000;

// As key_alignment: a key has the same place in its tile, whichever queries the job has.
inline constexpr int kWholeTiles = 0;

// What every forward kernel takes. Others extend it and BackwardParams, so neither may end in
// padding: nvcc would reuse that, and MSVC would not.
struct ForwardParams {
  Pass pass;
  Schedule schedule;
  Partials partials;
  int key_alignment;  // of a job's first key
  float blind_lse;
  bool fp8_cache;
  uint64_t key_policy;  // in L2, unless the decode kernel finds it from the lengths
  const float* sinks;
  Descale q_descale, k_descale, v_descale;
  Masks masks;
  Tensor qv;
  WidenedKeys widened;
};

// The backward's scratch pads each sequence to whole granules, so that tiles need no bounds.
inline constexpr int kStatsGranule = 128;
inline constexpr int kSumGranule = 16;

// A gradient that many blocks add to: (heads, rows, width) floats, in accumulator pieces of 16 x 8.
struct Sum {
  float* data;  // null if each block writes its own rows of the gradient instead
  int64_t rows;
  int heads, width;
  bool vectors;  // a piece is ordered (lane, register) rather than (register, lane)
};

inline constexpr int kSliceGranules = 8;

// The progress of hopper/backward/dq_sweeper.cuh. The counters are one array, which prepare zeroes.
struct Sweep {
  int* next_slice;         // null if the kernel leaves dQ to prepare and convert
  int *zeroed, *finished;  // for each unit
  int* converted;          // for each block, its first granule that is left
  int counters;
  int prepared_units;
  int jobs;                  // of a unit
  Divisor heads, members;    // of a sequence, and of a unit
  Divisor granules, slices;  // of a head; a slice is zeroed at a time
  Divisor blocks;
};

inline constexpr int kScratchCounters = 3;

struct Scratch {
  int64_t stats_rows;
  float* lse;          // (heads, stats_rows), as gradient.cuh encodes it
  float* minus_delta;  // (heads, stats_rows)
  Sum dq, dk, dv;
  // The query heads that add to one head of dk and dv: a group; or, for a fixed order, one job's.
  Divisor summed_heads;
  Sweep sweep;
  int* counters;  // which the first kernel zeroes for the schedules of later ones
  float* norms;   // (heads, stats_rows), with a bias: see publish_norms in gradient.cuh
};

struct BackwardParams {
  Pass pass;
  Schedule schedule;
  Scratch scratch;
  int members;  // query heads that one key tile streams: its group, or a part of it
  Tensor dout, dq, dk, dv;
  const float* dlse;
  float* delta;
  Masks masks;
  Bias dbias;
};

// The length of the row axis, and of the two offset axes, of every tensor map.
inline constexpr int kMapExtent = 1 << 30;

// A CUtensorMap. That type's own alignment is more than MSVC can pass by value.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct TensorMaps {
  TensorMap q, k, v;
  TensorMap out;  // in the backward, of dO
  TensorMap bias;
};

// The first tile slot of sequence `index` (from -1), which starts at `row` of a packed axis.
// Each sequence gets enough slots, and at most one too many, with no prefix sum.
FA_ANYWHERE int first_slot(int row, int index, int tile) { return row / tile + index + 1; }
FA_ANYWHERE int first_slot(int row, int index, const Divisor& tile) {
  return tile.divide(row) + index + 1;
}

}  // namespace fa
