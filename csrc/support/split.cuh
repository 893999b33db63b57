// Plans split-K for the kernels that have tiles of queries. The lengths are on the device, so this
// runs there, in one block, and a captured graph stays balanced as they change.
//
// A plan is a limit on the key tiles of one job; a longer sequence is split into equal parts. Each
// lane estimates the time under one limit, and the best one is written out.
#pragma once

#include <cfloat>

#include "shared/instances.cuh"
#include "shared/mask.cuh"
#include "shared/schedule.cuh"
#include "support/params.h"

namespace fa::support {

inline constexpr int kSplitWarps = 8, kSplitThreads = 32 * kSplitWarps;

// Costs, in the time of one key tile.
inline constexpr float kJobCost = 1.5f, kMergeCost = 2;

// The work of one sequence.
struct Load {
  int jobs, rows;      // before it is split
  int longest, first;  // key tiles of its last and first tile of queries

  Load() = default;

  FA_DEVICE Load(const SplitParams& params, int index) {
    const Pass& p = params.pass;
    const Schedule& schedule = params.schedule;
    const Sequence s = find_sequence(p, index);
    const int positions = params.tile_positions;
    const auto tiles_from = [&](int position) {
      const int keys = Band(p, s).keys_of(Range{position, position + positions}).size();
      return params.tile_keys.divide(keys + params.tile_keys.value - 1);
    };
    jobs = s.q.length > 0 ? count_tiles(schedule, s.q.length) * schedule.heads.value : 0;
    rows = min(int64_t{s.q.length} * p.heads, int64_t{kMaxLength});
    longest = jobs ? tiles_from(max(s.q.length - positions, 0)) : 0;
    first = jobs ? tiles_from(0) : 0;
  }

  FA_DEVICE float tiles() const { return 0.5f * jobs * (first + longest); }

  FA_DEVICE int parts(const SplitParams& params, int limit) const {
    if (limit == kMaxLength || (longest <= limit && !params.forced_parts)) return 1;
    return max(params.forced_parts ? min(params.forced_parts, longest)
                                   : int(ceil_div(unsigned(longest), limit)),
               1);
  }
};

// The work of several sequences under one limit.
struct Totals {
  int64_t jobs, rows;  // the second of partial results
  int longest;

  FA_DEVICE void add(const Totals& more) {
    *this = {jobs + more.jobs, rows + more.rows, max(longest, more.longest)};
  }

  FA_DEVICE void add(const Load& load, int parts) {
    if (parts == 1) return add({load.jobs, 0, load.longest});
    add({int64_t{load.jobs} * parts, int64_t{load.rows} * parts,
         int(ceil_div(unsigned(load.longest), parts))});
  }

  // FLT_MAX if the partial results or the work indices do not fit.
  FA_DEVICE float time(const SplitParams& params, float tiles, int limit) const {
    if (limit == kMaxLength) {
      if (params.forced_parts) return FLT_MAX / 2;
    } else if (rows > params.partials.rows || jobs > params.schedule.count) {
      return FLT_MAX;
    }
    // Equal jobs run in waves. Unequal ones end within most of a job of the fair share.
    const float job = longest + kJobCost, per_block = 1.f / params.blocks;
    const float waves = ceilf((jobs - 0.5f) * per_block) * job;
    const float fair = (tiles + kJobCost * jobs) * per_block;
    const float merge = rows ? kMergeCost + rows * per_block / 32 : 0;
    return fminf(waves, fmaxf(fair + 0.6f * job, job)) + merge;
  }
};

// Memory would be idle while the plan is made. So further blocks bring each sequence's first keys,
// which any plan needs, into L2. A thread takes one head of one key.
FA_DEVICE void prefetch_keys(const SplitParams& params) {
#if __CUDA_ARCH__ >= 900
  const Pass& p = params.pass;
  const unsigned index = (blockIdx.x - 1) * kSplitThreads + threadIdx.x, row = index / p.kv_heads;
  const int sequence = row / params.prefetched_keys;
  if (sequence >= p.batch) return;
  const Sequence s = find_sequence(p, sequence);
  const int key = Band(p, s).keys_of(0).begin + row % params.prefetched_keys;
  if (s.q.length == 0 || key >= s.k.length) return;
  const PagedRow at =
      p.cache.page_table ? readable_page(p.cache, s.k, key) : PagedRow{s.k.batch, s.k.start + key};
  const auto prefetch = [&](const Tensor& from, int width) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                     from.at(at.page, at.row, index % p.kv_heads)),
                 "r"(width * params.element_bytes));
  };
  prefetch(p.k, p.head_dim);
  prefetch(p.v, p.value_dim);
#endif
}

// The loads of the sequences from -1 to batch + 1, of which the last has none. Shared memory holds
// one round of them, so a larger batch is read again in every pass.
class Rounds {
 public:
  static constexpr int kSize = 2560;

  FA_DEVICE Rounds(const SplitParams& params, Load (&loads)[kSize])
      : params_(params), loads_(loads), count_(params.pass.batch + 3) {}

  // The whole block calls visit(first sequence, count) for each round.
  template <class Visit>
  FA_DEVICE void each(bool first_pass, Visit visit) const {
    FA_ROLLED for (int first = 0; first < count_; first += kSize) {
      const int count = min(kSize, count_ - first);
      if (first_pass || count_ > kSize) {
        __syncthreads();
        FA_ROLLED for (int i = threadIdx.x; i < count; i += kSplitThreads) {
          loads_[i] = first + i + 1 < count_ ? Load(params_, first + i - 1) : Load{};
        }
        if (!first_pass) __syncthreads();
      }
      visit(first - 1, count);
    }
  }

 private:
  const SplitParams& params_;
  Load (&loads_)[kSize];
  const int count_;
};

template <class T>
__global__ __launch_bounds__(kSplitThreads) void split(const __grid_constant__ SplitParams params) {
  describe_kernel<SupportKernel<T, kSplitThreads, 0>, Role::kSplit>();
  const int own = warp();
  __shared__ float tiles_of[kSplitWarps];
  __shared__ Totals totals_of[kSplitWarps][32];
  __shared__ Load loads[Rounds::kSize];
  pdl_wait_and_launch();
  if (blockIdx.x > 0) return prefetch_keys(params);
  const Rounds rounds(params, loads);
  float tiles = 0;
  // In the first pass, a thread reads only what it wrote.
  rounds.each(true, [&](int, int count) {
    FA_ROLLED for (int i = threadIdx.x; i < count; i += kSplitThreads) tiles += loads[i].tiles();
  });
  tiles = sum_lanes<32>(tiles);
  if (lane() == 0) tiles_of[own] = tiles;
  __syncthreads();
  tiles = sum_lanes<kSplitWarps>(tiles_of[lane() % kSplitWarps]);

  // No limit, and then from twice a block's fair share down to a seventh of it.
  const float fair = fminf(tiles / params.blocks, 1 << 28);
  int limit =
      lane() == 0 ? kMaxLength : max(int(ceilf(fair * exp2f((9 - lane()) / 8.f))), kFewestTiles);
  Totals totals{};
  rounds.each(false, [&](int, int count) {
    FA_ROLLED for (int i = own; i < count; i += kSplitWarps) {
      totals.add(loads[i], loads[i].parts(params, limit));
    }
  });
  totals_of[own][lane()] = totals;
  __syncthreads();

  if (own == 0) {
    FA_UNROLL for (int i = 1; i < kSplitWarps; ++i) totals.add(totals_of[i][lane()]);
    const float time = totals.time(params, tiles, limit), least = -max_lanes<32>(-time);
    limit = __shfl_sync(kAllLanes, limit, __ffs(__ballot_sync(kAllLanes, time == least)) - 1);
    if (lane() == 0 && params.schedule.counter) *params.schedule.counter = 0;
  }
  int rows_before = 0, jobs_before = 0;
  rounds.each(false, [&](int first, int count) {
    FA_ROLLED for (int base = 0; own == 0 && base < count; base += 32) {
      const int i = base + lane();
      const Load load = i < count ? loads[i] : Load{};
      const int parts = load.parts(params, limit);
      const int rows = parts > 1 ? load.rows * parts : 0, jobs = load.jobs * parts;
      rows_before += sum_through_lane(rows);
      jobs_before += sum_through_lane(jobs);
      if (i < count) {
        split_of(params.partials, first + i) = {parts, rows_before - rows, jobs_before - jobs,
                                                first + i};
      }
      rows_before = __shfl_sync(kAllLanes, rows_before, 31);
      jobs_before = __shfl_sync(kAllLanes, jobs_before, 31);
    }
  });
}

}  // namespace fa::support
