// The jobs of the masked and wide kernels, whose streamed tiles need not be adjacent. The producer
// walks them, and tells the consumers of each step beside the first tensor that it streams.
//
// A config C says whether it owns keys or queries (kOwnsKeys), and how many rows it owns (kOwned)
// and streams at a time (kStreamed).
#pragma once

#include "hopper/frame/jobs.cuh"
#include "shared/block_mask.cuh"

namespace fa::hopper {

// A walk needs more registers than the other producers have.
inline constexpr int kWalkRegisters = 40;

// The steps of a job, over `heads` query heads. A job that owns keys has its queries from
// `tiles.begin` to `end`.
template <class C>
class Steps {
 public:
  FA_DEVICE Steps(const Pass& p, const BlockMask& mask, const Job& job, int heads)
      : mask_(mask), job_(job), heads_(heads) {
    const Range own{job.first, job.first + C::kOwned};
    range_ = C::kOwnsKeys ? Range{job.tiles.begin, job.end} : Band(p, job.sequence).keys_of(own);
  }

  // The whole warp must call.
  FA_DEVICE int count() const {
    if (!lists().data) return heads_ * TileRange::covering<C::kStreamed>(range_).count;
    int steps = 0;
    FA_ROLLED for (int i = 0; i < heads_; ++i) steps += walk(job_.head + i).count(mask_);
    return steps;
  }

  // Without a mask, queries go from the last to the first, and at each position every head. So
  // causal jobs in flight read the same rows.
  template <class Visit>
  FA_DEVICE void each(Visit visit) const {
    if (lists().data) {
      FA_ROLLED for (int head = job_.head; head < job_.head + heads_; ++head) {
        FA_ROLLED for (auto at = walk(head); !at.done(); at.advance(mask_)) visit(at.step());
      }
      return;
    }
    const TileRange tiles = TileRange::covering<C::kStreamed>(range_);
    FA_ROLLED for (int i = 0; i < tiles.count; ++i) {
      const int first = tiles.begin + (C::kOwnsKeys ? tiles.count - 1 - i : i) * C::kStreamed;
      FA_ROLLED for (int head = job_.head; head < job_.head + heads_; ++head) {
        visit(Step{first, head, kWholeBlock});
      }
    }
  }

 private:
  FA_DEVICE const BlockLists& lists() const { return C::kOwnsKeys ? mask_.by_key : mask_.by_query; }

  FA_DEVICE TileWalk<C::kStreamed> walk(int head) const {
    return {mask_, lists(), job_.sequence.index, head, job_.first, range_};
  }

  const BlockMask& mask_;
  const Job& job_;
  const int heads_;
  Range range_;
};

// Tells the consumers what the next stage will hold. Its load must follow.
template <int Stages>
FA_DEVICE void announce_step(const Producer<Stages>& ring, Step (&steps)[Stages], Step step) {
  Step& slot = steps[ring.wait()];
  if (lane() == 0) slot = step;
}

}  // namespace fa::hopper
