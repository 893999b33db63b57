// Gives a call's masks the forms that the tiled kernels read, with no wait for the GPU.
//
// A boolean mask becomes a block mask in the workspace:
//   1. pack_mask reads each block once for all heads that share it, and writes its bitmaps;
//   2. list_runs joins the blocks of each row, and of each column, into runs.
// Indices take the same way, after marks.cuh has set their bits. Every block has a place of its
// own for a bitmap and a run, so nothing is counted across blocks.
#pragma once

#include "shared/block_mask.cuh"
#include "shared/indices.cuh"
#include "shared/instances.cuh"
#include "support/params.h"

namespace fa::support {

inline constexpr int kHiddenBlock = -2;  // as a bitmap's index
inline constexpr int kMaskThreads = 256, kPackThreads = 32 * kRowWords * kRowWords;

FA_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

// Bit i of lane j becomes bit j of lane i.
FA_DEVICE uint32_t transposed_bits(uint32_t x) {
  uint32_t low = 0xffff;
  FA_UNROLL for (int step = 16; step > 0; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, x, step);
    x = lane() & step ? x & ~low | (other & ~low) >> step : x & low | (other & low) << step;
  }
  return x;
}

FA_DEVICE uint4& bitmap_row(const MaskParams& params, int bitmap, int row) {
  static_assert(sizeof(uint4) == 4 * kRowWords);
  return reinterpret_cast<uint4*>(params.bitmaps)[int64_t{bitmap} * kMaskBlock + row];
}

FA_DEVICE uint32_t& bitmap_word(const MaskParams& params, int bitmap, int row, int word) {
  return reinterpret_cast<uint32_t*>(&bitmap_row(params, bitmap, row))[word];
}

// The rows that a mask is read for. One that sequences share is read whole.
FA_DEVICE Sequence masked_sequence(const MaskParams& params, int index) {
  const Pass& p = params.pass;
  if (!params.shared) return find_sequence(p, index);
  return {0, {0, 0, p.queries.rows}, {0, 0, p.cache.capacity}};
}

// Bit i is the mask's value in row i from `from`, for the rows that `exist`.
FA_DEVICE uint32_t read_column(const char* from, int64_t stride, uint32_t exist) {
  char values[32];
  FA_UNROLL for (int i = 0; i < 32; ++i, from += stride) values[i] = exist >> i & 1 ? *from : 0;
  uint32_t bits = 0;
  FA_UNROLL for (int i = 0; i < 32; ++i) bits |= values[i] ? 1u << i : 0;
  return bits;
}

// A block of the mask, and how many of its queries and keys exist.
struct MaskBlock {
  Coordinates at;
  int first_key, queries, keys;
  bool outside;  // of the sequence, or of its band

  FA_DEVICE MaskBlock(const MaskParams& params, int block) : at(unravel(block, params.blocks)) {
    const Bias& mask = params.mask;
    const Sequence s = masked_sequence(params, at.sequence);
    // Along an axis that is broadcast, one block stands for all.
    const bool one_query = mask.data && !mask.query_stride, one_key = mask.data && !mask.key_stride;
    first_key = s.k.start + at.key * kMaskBlock;
    queries = one_query ? kMaskBlock : s.q.length - at.query * kMaskBlock;
    keys = one_key ? kMaskBlock : s.k.length - at.key * kMaskBlock;
    outside = queries <= 0 || keys <= 0;
    if (!params.shared && !one_query && !one_key) {
      const Range own{at.query * kMaskBlock, (at.query + 1) * kMaskBlock};
      const Range seen = Band(params.pass, s).keys_of(own);
      outside |= at.key * kMaskBlock >= seen.end || (at.key + 1) * kMaskBlock <= seen.begin;
    }
  }
};

FA_DEVICE int state_of(int block, bool some, bool all) {
  return !some ? kHiddenBlock : all ? kWholeBlock : block;
}

// Each warp takes 32 x 32 values. Single bytes serve every alignment, and so many are in flight
// that memory is still the limit.
FA_DEVICE void pack_values(const MaskParams& params, int block, const MaskBlock& own) {
  const Bias& mask = params.mask;
  const int down = warp() / kRowWords, across = warp() % kRowWords;
  const int row = 32 * down + lane(), column = 32 * across + lane();
  const uint32_t exist = column < own.keys ? low_bits(own.queries - 32 * down) : 0;
  const char* from = mask.at(own.at.sequence, own.at.head, own.at.query * kMaskBlock + 32 * down,
                             own.first_key + column);
  const uint32_t bits = read_column(from, mask.query_stride, exist);
  const bool some = __syncthreads_or(bits != 0), all = !__syncthreads_or(bits != exist);
  if (threadIdx.x == 0) params.table[block] = state_of(block, some, all);
  if (!some || all) return;
  bitmap_word(params, block, row, across) = transposed_bits(bits);
  if (params.by_key) bitmap_word(params, params.blocks.count + block, column, down) = bits;
}

// The bits of indices are already in place, so one warp is enough.
FA_DEVICE void pack_marks(const MaskParams& params, int block, const MaskBlock& own) {
  uint32_t bits[kRowWords][kRowWords], set = 0, clear = 0;
  FA_UNROLL for (int down = 0; down < kRowWords; ++down) {
    const int row = 32 * down + lane();
    const uint4 words = row < own.queries ? bitmap_row(params, block, row) : uint4{};
    memcpy(bits[down], &words, sizeof words);
    FA_UNROLL for (int across = 0; across < kRowWords; ++across) {
      const uint32_t exist = row < own.queries ? low_bits(own.keys - 32 * across) : 0;
      set |= bits[down][across] &= exist;
      clear |= bits[down][across] ^ exist;
    }
  }
  const bool some = __any_sync(kAllLanes, set), all = !__any_sync(kAllLanes, clear);
  if (lane() == 0) params.table[block] = state_of(block, some, all);
  if (!some || all || !params.by_key) return;
  FA_UNROLL for (int across = 0; across < kRowWords; ++across) {
    const auto word = [&](int down) { return transposed_bits(bits[down][across]); };
    bitmap_row(params, params.blocks.count + block, 32 * across + lane()) = {word(0), word(1),
                                                                             word(2), word(3)};
  }
}

// A block takes one block of a boolean mask, or one of the indices' in each warp.
template <class T>
__global__ __launch_bounds__(kPackThreads,
                             2) void pack_mask(const __grid_constant__ MaskParams params) {
  describe_kernel<SupportKernel<T, kPackThreads, kMaskBlock>, Role::kPackMask>();
  pdl_wait_and_launch();
  const int block = params.mask.data ? blockIdx.x : blockIdx.x * (kPackThreads / 32) + warp();
  if (block >= params.blocks.count) return;
  const MaskBlock own(params, block);
  if (!own.outside) {
    params.mask.data ? pack_values(params, block, own) : pack_marks(params, block, own);
  } else if ((params.mask.data ? threadIdx.x : lane()) == 0) {
    params.table[block] = kHiddenBlock;
  }
}

// A warp takes one row of blocks; after all rows come the columns.
template <class T>
__global__ __launch_bounds__(kMaskThreads) void list_runs(
    const __grid_constant__ MaskParams params) {
  describe_kernel<SupportKernel<T, kMaskThreads, kMaskThreads / 32>, Role::kListRuns>();
  pdl_wait_and_launch();
  const Extents& blocks = params.blocks;
  const int rows = blocks.keys.divide(blocks.count), columns = blocks.queries.divide(blocks.count);
  int list = blockIdx.x * (kMaskThreads / 32) + warp();
  const bool by_key = list >= rows;
  if (by_key) list -= rows;
  if (by_key && (!params.by_key || list >= columns)) return;
  const Divisor& lists = by_key ? blocks.keys : blocks.queries;
  const int length = (by_key ? blocks.queries : blocks.keys).value;
  const int plane = lists.divide(list), own = list - plane * lists.value;
  const int* table = params.table + plane * lists.value * length + own * (by_key ? 1 : length);
  const auto state = [&](int i) {
    return unsigned(i) < unsigned(length) ? table[i * (by_key ? lists.value : 1)] : kHiddenBlock;
  };

  const int shift = by_key ? blocks.count : 0, first = shift + list * length;
  int end = first;
  FA_ROLLED for (int i = lane(); i - lane() < length; i += 32) {
    const int bitmap = state(i);
    const bool seen = bitmap != kHiddenBlock, whole = bitmap == kWholeBlock;
    const bool begins = seen && !(whole && state(i - 1) == kWholeBlock);
    const bool ends = seen && !(whole && state(i + 1) == kWholeBlock);
    const uint32_t begun = __ballot_sync(kAllLanes, begins);
    int* run = params.runs + int64_t{3} * (end + __popc(begun & low_bits(lane() + 1)) - 1);
    if (begins) run[0] = i * kMaskBlock, run[2] = whole ? kWholeBlock : bitmap + shift;
    if (ends) run[1] = i + 1 == length ? kMaxLength : (i + 1) * kMaskBlock;
    end += __popc(begun);
  }
  int* to = by_key ? params.by_key : params.by_query;
  FA_ROLLED for (int member = lane(); member < params.members; member += 32) {
    const int64_t place = (int64_t{plane} * params.members + member) * lists.value + own;
    to[2 * place] = first, to[2 * place + 1] = end;
  }
}

template <class Element>
FA_DEVICE uint4 gather_vector(const char* from, int64_t stride, int count) {
  Element values[16 / sizeof(Element)];
  FA_UNROLL for (int i = 0; i < 16 / sizeof(Element); ++i, from += stride) {
    values[i] = i < count ? *reinterpret_cast<const Element*>(from) : 0;
  }
  uint4 vector;
  memcpy(&vector, values, sizeof vector);
  return vector;
}

// Copies a bias into rows that TMA can read. A thread writes 16 bytes.
template <class T>
__global__ __launch_bounds__(kMaskThreads) void align_bias(
    const __grid_constant__ AlignParams params) {
  describe_kernel<SupportKernel<T, kMaskThreads, 0>, Role::kAlignBias>();
  pdl_wait_and_launch();
  const int index = blockIdx.x * kMaskThreads + threadIdx.x;
  if (index >= params.vectors.count) return;
  const Coordinates at = unravel(index, params.vectors);
  const Bias& bias = params.from;
  const int key = at.key * (bias.element == FA_FP32 ? 4 : bias.element == FA_BOOL ? 16 : 8);
  const char* from = bias.at(at.sequence, at.head, at.query, key);
  const auto gather = [&](auto element) {
    return gather_vector<decltype(element)>(from, bias.key_stride, params.keys - key);
  };
  reinterpret_cast<uint4*>(params.to)[index] = bias.element == FA_FP32   ? gather(uint32_t{})
                                               : bias.element == FA_BOOL ? gather(uint8_t{})
                                                                         : gather(uint16_t{});
}

}  // namespace fa::support
