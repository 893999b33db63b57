// Block masks, in the format of flash_attn.h: which tiles to visit, and which of their scores to
// hide. All indices pass through here and are clamped, so wrong ones cannot lead outside an array.
#pragma once

#include "shared/mask.cuh"

namespace fa {

inline constexpr int kWholeBlock = -1;  // as a bitmap's index

// One streamed tile.
struct Step {
  int first;  // row
  int head;   // of the queries
  int bitmap;
};

// The tiles of Size streamed rows that one block of owned rows visits within a range. Without a
// mask, that is the whole range. Tiles begin on multiples of Size.
template <int Size>
class TileWalk {
  static_assert(kMaskBlock % Size == 0, "A tile lies in one block.");

 public:
  FA_DEVICE TileWalk(const BlockMask& mask, const BlockLists& lists, int sequence, int head,
                     int owned_row, Range range)
      : range_{range.begin & -Size, range.size() ? range.end : 0},
        step_{range_.begin, head, kWholeBlock},
        run_end_(lists.data ? 0 : range_.end) {
    if (!lists.data) return;
    const int* list = lists.data + sequence * lists.batch_stride + head * lists.head_stride +
                      owned_row / kMaskBlock * lists.block_stride;
    first_run_ = next_run_ = clamp(list[0], 0, mask.run_count);
    end_run_ = clamp(list[1], 0, mask.run_count);
    enter_run(mask);
  }

  FA_DEVICE bool done() const { return step_.first >= run_end_; }
  FA_DEVICE Step step() const { return step_; }

  FA_DEVICE void advance(const BlockMask& mask) {
    step_.first += Size;
    enter_run(mask);
  }

  // The steps of a whole walk under a mask. The whole warp must call.
  FA_DEVICE int count(const BlockMask& mask) const {
    int steps = 0;
    FA_ROLLED for (int run = first_run_ + lane(); run < end_run_; run += 32) {
      steps += ceil_div(rows_of(mask, run).size(), Size);
    }
    return __reduce_add_sync(kAllLanes, steps);
  }

 private:
  FA_DEVICE Range rows_of(const BlockMask& mask, int run) const {
    const int* given = mask.runs + int64_t{3} * run;
    return {max(given[0] & -Size, range_.begin), clamp(given[1], 0, range_.end)};
  }

  FA_DEVICE void enter_run(const BlockMask& mask) {
    FA_ROLLED for (; done() && next_run_ < end_run_; ++next_run_) {
      const Range rows = rows_of(mask, next_run_);
      step_.first = rows.begin;
      run_end_ = rows.end;
      step_.bitmap = min(mask.runs[int64_t{3} * next_run_ + 2], mask.bitmap_count - 1);
    }
  }

  Range range_;
  Step step_;
  int run_end_, first_run_ = 0, next_run_ = 0, end_run_ = 0;
};

// From a bitmap that has a row for each key to the one that has a row for each query.
FA_DEVICE int query_bitmap(const BlockMask& mask, int key_bitmap) {
  return key_bitmap < 0 ? kWholeBlock : max(key_bitmap - mask.bitmap_count / 2, 0);
}

// Sets to -inf what a partial block hides from a thread's two `rows`, from column `first` on.
template <int Columns>
FA_DEVICE void hide_in_block(Accumulator<Columns>& scores, const BlockMask& mask, int bitmap,
                             const int (&rows)[2], int first) {
  constexpr int kRowWords = kMaskBlock / 32;
  if (bitmap < 0) return;
  const unsigned column = unsigned(first) % kMaskBlock;
  const int shift = (Columns < 32 ? column % 32 : 0) + fragment_column(0);
  uint32_t words[2][ceil_div(Columns, 32)];
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const int64_t row = int64_t{bitmap} * kMaskBlock + unsigned(rows[r]) % kMaskBlock;
    const uint32_t* from = mask.bitmaps + row * kRowWords + column / 32;
    FA_UNROLL for (int i = 0; i < ceil_div(Columns, 32); ++i) words[r][i] =
        __ldg(from + i) >> shift;
  }
  scores.each([&](float& x, int r, int c) {
    if (!(words[r][c / 8] & 1u << (c % 8 / 2 * 8 + c % 2))) x = -infinity();
  });
}

}  // namespace fa
