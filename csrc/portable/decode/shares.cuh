// How the decode kernel divides a batch among its blocks. Only the device knows the lengths, so
// each block works out its own share, and a captured graph stays balanced as they change.
//
// The key tiles of all sequences lie on one line, which is cut into equal shares (stream-K). A
// share may end one sequence, hold others whole and begin another. In a short call, going on to a
// second sequence costs more than it saves, so there each sequence is padded to whole shares.
// Where the lengths cannot differ by much, the host fixes the parts, which saves a microsecond.
#pragma once

#include "portable/decode/params.h"
#include "shared/mask.cuh"
#include "shared/schedule.cuh"
#include "shared/usual_pass.cuh"

namespace fa::portable {

// In tiles: what starting a sequence costs, the smallest share, and the largest of a short call.
inline constexpr int kSequenceCost = 2, kSmallestShare = 2, kShortShare = 24;

struct Reach {
  Sequence s;
  Range keys;  // that any of its queries sees
};

// Of a sequence of the batch, and not of a filler.
FA_DEVICE Reach find_reach(const Pass& pass, int index) {
  return with_usual_pass(pass, [&](const Pass& p) {
    __builtin_assume(0 <= index && index < p.batch && !is_filler(index, p.batch));
    const Sequence s = find_sequence(p, index);
    const Range keys = Band(p, s).keys_of(Range{0, s.q.length});
    return Reach{s, {keys.begin, s.q.length > 0 ? keys.end : keys.begin}};
  });
}

// One sequence's tiles within a share.
struct Segment {
  Part part;
  Range tiles;  // the end may lie past the sequence's
};

template <int TileKeys>
class Share {
 public:
  // The whole block calls this. `lengths` is shared memory for one int per bucket.
  FA_DEVICE Share(const DecodeParams& params, int index, int* lengths)
      : params_(params), index_(index), sequence_(params.partials.fixed_parts.divide(index)) {
    const Shares& shares = params.shares;
    evicts_ = params.key_policy == kEvictFirst;
    if (shares.count == 0) return;
    FA_ROLLED for (int i = threadIdx.x; i < shares.buckets; i += blockDim.x) {
      lengths[i] = length_of_bucket(i);
    }
    __syncthreads();
    int total = 0;
    FA_ROLLED for (int i = lane(); i < shares.buckets; i += 32) total += lengths[i];
    total = __reduce_add_sync(kAllLanes, total);
    evicts_ = total <= shares.most_evicted;
    padded_ = total <= shares.whole * kShortShare;
    const unsigned line = total + (padded_ ? 0 : kSequenceCost * (shares.buckets - 1));
    size_ = max(int(ceil_div(line, padded_ ? shares.whole : shares.even)), kSmallestShare);
    find_first_sequence(lengths);
    __syncthreads();
  }

  FA_DEVICE bool done() const {
    return sequence_ >= params_.pass.batch || start_ >= (index_ + 1) * size_;
  }
  FA_DEVICE int sequence() const { return sequence_; }
  FA_DEVICE uint64_t policy() const { return evicts_ ? kEvictFirst : kEvictNormal; }

  // Moves past the current sequence. The segment has no part if the share holds none of its tiles.
  FA_DEVICE Segment take(const Reach& reach) {
    const int length = length_of(reach), start = start_;
    if (params_.shares.count == 0) return take_fixed_part(reach.s, length);
    ++sequence_;
    start_ += cost_of(length);
    const int first = unsigned(start) / size_, last = unsigned(start + length - 1) / size_;
    const int count = last - first + 1;
    if (index_ >= first + count) return {{0, 0}};
    // At most one split sequence starts in a share, so two places for each share are enough.
    const int rows = params_.partials.longest_q * params_.pass.heads;
    const Part part{index_ - first, count, 2 * first * rows};
    const int size = padded_ ? ceil_div(unsigned(length), count) : size_;
    const int begin = padded_ ? part.index * size : index_ * size - start;
    return {part, {max(begin, 0), part.index + 1 == count ? kPastEnd : begin + size}};
  }

 private:
  static constexpr int kPastEnd = kMaxLength / TileKeys;

  FA_DEVICE Segment take_fixed_part(const Sequence& s, int length) {
    const Divisor& parts = params_.partials.fixed_parts;
    const Split split = fixed_split(params_, s.index, s.q.length);
    const int part = index_ - s.index * parts.value;
    const int size = parts.divide(length + parts.value - 1);
    sequence_ = params_.pass.batch;
    if (part >= split.parts) return {{0, 0}};
    return {{part, split.parts, split.first_row},
            {part * size, part + 1 == split.parts ? kPastEnd : (part + 1) * size}};
  }

  // A sequence with more queries than the caller's hint has no room for partial results, so it
  // counts as one tile.
  FA_DEVICE int length_of(const Reach& reach) const {
    const int most = reach.s.q.length > params_.partials.longest_q ? 1 : params_.shares.longest;
    return clamp(ceil_div(unsigned(reach.keys.size()), TileKeys), 1, most);
  }

  // With the cost of starting each sequence but the first.
  FA_DEVICE int length_of_bucket(int bucket) const {
    const Pass& p = params_.pass;
    const int first = bucket * params_.shares.bucket;
    int length = -kSequenceCost, i = min(first + params_.shares.bucket, p.batch);
    do {
      length += length_of(find_reach(p, --i)) + kSequenceCost;
    } while (i > first);
    return length;
  }

  FA_DEVICE int cost_of(int length) const {
    return padded_ ? ceil_div(unsigned(length), size_) * size_ : length + kSequenceCost;
  }

  // The first of its bucket, that is. take() passes over those that end before the share.
  FA_DEVICE void find_first_sequence(const int* lengths) {
    const int buckets = params_.shares.buckets, begin = index_ * size_;
    sequence_ = params_.pass.batch, start_ = 0;
    FA_ROLLED for (int first = 0; first < buckets; first += 32) {
      const int cost = first + lane() < buckets ? cost_of(lengths[first + lane()]) : 0;
      if (const int all = __reduce_add_sync(kAllLanes, cost); start_ + all <= begin) {
        start_ += all;
        continue;
      }
      const int end = start_ + sum_through_lane(cost);
      const int owner = __ffs(__ballot_sync(kAllLanes, end > begin)) - 1;
      sequence_ = (first + owner) * params_.shares.bucket;
      start_ = __shfl_sync(kAllLanes, end - cost, owner);
      return;
    }
  }

  const DecodeParams& params_;
  const int index_;
  int size_ = 1;
  bool padded_ = false, evicts_;
  int sequence_, start_ = 0;  // the current sequence, and where it starts on the line
};

}  // namespace fa::portable
