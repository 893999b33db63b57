// What the host hands to a kernel: plain data, with no CuTe, so that host files compile quickly.
#pragma once

#include <cstdint>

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

// How a tensor's row axis divides into sequences.
struct Axis {
  int rows;
  const int* offsets;  // null unless the sequences are packed
  const int* used;
};

struct Cache {
  int batches;  // rows of the cache, or pages
  const int *leftpad, *batch_index, *page_table;
  int64_t page_table_stride;
  int capacity;  // of one sequence
  Divisor page_size;
  Axis appended;
};

struct Window {
  int left, right;  // kMaxLength where unbounded
  bool chunked;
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

struct Problem {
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

// The order in which blocks take the tiles of one axis: see schedule.cuh.
struct Schedule {
  int count;       // of work indices; with packed sequences, some name no tile
  Divisor heads;   // units of work that share a tile's rows
  Divisor fold;    // heads of a GQA group that are folded into the rows of one tile
  int tail_tiles;  // about so many tiles at the end go longest first
  bool reverse;    // whether a sequence's last tile is its longest
  int* counter;    // zeroed; where persistent blocks draw indices. If null, they stride.
};

inline constexpr int kMaxSplits = 128;

// Split-K: results over parts of the keys, which the merge kernel joins. Rows are indexed as in the
// LSE.
struct Partials {
  int splits;  // at most; 1 means that the rest is unused
  int64_t rows;
  float* out;   // (splits, rows, value_dim)
  float* lse;   // (splits, rows), in base 2
  int* counts;  // (rows) parts in use; a row with one part was written in full
};

struct Descale {
  const float* data;
  int64_t batch_stride, head_stride;
};

struct ForwardParams {
  Problem problem;
  Schedule schedule;
  Partials partials;
  int decode_shares;  // if positive, the decode kernel deals so many parts out by length
  int key_alignment;  // of a job's first key; in a paged cache, also the rows of one TMA copy
  const float* sinks;
  float blind_lse;
  Descale q_descale, k_descale, v_descale;
  Tensor transposed_v;  // of FP8, if it is made ahead
};

inline constexpr int kTransposedKeys = 128;

struct Rotary {
  const void *cos, *sin;
  bool bf16, interleaved, moves_queries;
  int rows, dim;
  const int* positions;
};

struct AppendParams {
  Problem problem;
  Schedule keys, queries;
  Tensor k, v, rotated_q;
  Rotary rotary;
};

// The backward's scratch pads each sequence to whole granules, so that tiles need no bounds.
inline constexpr int kStatsGranule = 128;
inline constexpr int kSumGranule = 16;

// A gradient that many blocks add to: (heads, rows, width) floats, in accumulator pieces of 16 x 8.
struct Sum {
  float* data;  // null if each block writes its own rows of the gradient instead
  int64_t rows;
  int width;
  bool vectors;  // a piece is ordered (lane, register) rather than (register, lane)
};

struct Scratch {
  int64_t stats_rows;
  float* lse;          // (heads, stats_rows), in base 2; +inf where a row has no weights
  float* minus_delta;  // (heads, stats_rows)
  Sum dq, dk, dv;
  int* counters;  // two, which the first kernel zeroes for the schedules of later ones
};

struct BackwardParams {
  Problem problem;
  Schedule schedule;
  Scratch scratch;
  int members;  // query heads that one key tile streams: its group, or a part of it
  Tensor dout, dq, dk, dv;
  const float* dlse;
  float* delta;
};

struct ConvertParams {
  Problem problem;
  Schedule schedule;
  bool of_keys;
  Sum from;
  Tensor to;
  int width;
  float factor;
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
};

// The first tile slot of sequence `index` (from -1), which starts at `row` of a packed axis.
// Each sequence gets enough slots, and at most one too many, with no prefix sum.
FA_ANYWHERE int first_slot(int row, int index, int tile) { return row / tile + index + 1; }

}  // namespace fa
