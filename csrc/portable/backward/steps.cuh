// The tiles of queries that stream past a block's keys, for each of its heads.
#pragma once

#include "shared/block_mask.cuh"
#include "shared/instances.cuh"
#include "shared/query_parts.cuh"

namespace fa::portable {

// From the last queries to the first, so that causal blocks in flight read the same rows.
template <int Queries>
class BandQueries {
 public:
  FA_DEVICE BandQueries(const BackwardParams& params, const Sequence&,
                        const StreamedQueries<Queries>& streamed, int)
      : params_(params), first_head_(streamed.first_head) {
    const TileRange tiles = TileRange::covering<Queries>(streamed.positions);
    begin_ = tiles.begin;
    step_ = {tiles.begin + (tiles.count - 1) * Queries, first_head_, kWholeBlock};
  }

  FA_DEVICE bool done() const { return step_.first < begin_; }
  FA_DEVICE Step step() const { return step_; }

  FA_DEVICE void advance() {
    if (++step_.head < first_head_ + params_.members) return;
    step_.first -= Queries;
    step_.head = first_head_;
  }

 private:
  const BackwardParams& params_;
  const int first_head_;
  int begin_;
  Step step_;
};

// One head after another, since each may have a list of its own.
template <int Queries>
class ListedQueries {
 public:
  FA_DEVICE ListedQueries(const BackwardParams& params, const Sequence& s,
                          const StreamedQueries<Queries>& streamed, int first_key)
      : params_(params),
        s_(s),
        first_key_(first_key),
        positions_(streamed.positions),
        last_head_(streamed.first_head + params.members - 1),
        walk_(walk_of(streamed.first_head)) {
    pass_finished_heads();
  }

  FA_DEVICE bool done() const { return walk_.done(); }
  FA_DEVICE Step step() const { return walk_.step(); }

  FA_DEVICE void advance() {
    walk_.advance(params_.masks.blocks);
    pass_finished_heads();
  }

 private:
  FA_DEVICE TileWalk<Queries> walk_of(int head) const {
    const BlockMask& mask = params_.masks.blocks;
    return {mask, mask.by_key, s_.index, head, first_key_, positions_};
  }

  FA_DEVICE void pass_finished_heads() {
    FA_ROLLED while (done() && step().head < last_head_) walk_ = walk_of(step().head + 1);
  }

  const BackwardParams& params_;
  const Sequence& s_;
  const int first_key_;
  const Range positions_;
  const int last_head_;
  TileWalk<Queries> walk_;
};

template <class C>
using QuerySteps =
    std::conditional_t<kHas<C, kBlockMask>, ListedQueries<C::kQueries>, BandQueries<C::kQueries>>;

}  // namespace fa::portable
