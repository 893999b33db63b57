// The Hopper forward with a bias or a block mask. Its consumers are those of the plain forward. The
// producer's warps load K and the steps, V, Q, and the bias.
#include "hopper/forward/consumer.cuh"

namespace fa::hopper {

// A job with no keys has one step, which no list names.
template <class C>
FA_DEVICE TileWalk<C::kKeys> walk_of(const ForwardParams& params, const Job& job) {
  const BlockMask& mask = params.masks.blocks;
  const Sequence& s = job.sequence;
  const Range keys = Band(params.pass, s).keys_of(Range{job.first, job.end});
  BlockLists lists = mask.by_query;
  if (s.k.length == 0) lists.data = nullptr;
  return {mask,     lists,     s.index,
          job.head, job.first, s.k.length ? part_of<C::kKeys>(keys, job.part) : Range{0, 1}};
}

// A job with no keys runs one masked tile of zeros, which keeps the pipeline in step.
template <class C>
FA_DEVICE Job plan_masked_job(const ForwardParams& params, int index) {
  const Pass& p = params.pass;
  // No call here has these, and the leader has no register to spare for them.
  __builtin_assume(!p.cache.leftpad);
  __builtin_assume(!p.queries.offsets);
  __builtin_assume(!p.keys.offsets);
  const Work work = find_query_work(p, p.queries, params.schedule, params.partials, index);
  Job job = plan_query_job<C::kKeys>(p, params.schedule, params.fold, work, C::kKeys);
  if (!job.exists) return job;
  job.tiles.count = walk_of<C>(params, job).count(params.masks.blocks);
  if (job.tiles.count == 0) {
    job.sequence.k.length = 0;
    job.tiles = {0, 1};
  }
  return job;
}

template <class C>
FA_DEVICE void produce_masked(const ForwardParams& params, const TensorMaps& maps,
                              typename C::Storage& shared, int own_warp) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  const auto each_step = [&](const Job& job, auto visit) {
    auto at = walk_of<C>(params, job);
    // The leader would spill, if it could not use uniform registers.
    FA_ROLLED for (; uniform(!at.done()); at.advance(params.masks.blocks)) visit(at.step());
  };
  const auto load_keys = [&](auto& ring, auto& tiles, Mapped from, const Job& job, int first) {
    const int head = p.group.divide(job.head);
    if (p.cache.page_table) {
      load_pages<T>(ring, tiles, from, p.cache, params.page_box, job, head, first,
                    params.key_policy);
    } else {
      load<T>(ring, tiles, from.map, Place(from.tensor, job.sequence.k, first, head), C::kKeys,
              params.key_policy);
    }
  };
  if (own_warp == 0) {
    Producer ring(shared.k_pipeline);
    lead_jobs<false>(
        shared.queue, params.schedule, [&] { return count_forward_jobs(params); },
        [&](int index) { return plan_masked_job<C>(params, index); },
        [&](const Job& job) {
          each_step(job, [&](Step step) {
            announce_step(ring, shared.steps, step);
            load_keys(ring, shared.k, {maps.k, p.k}, job, step.first);
          });
        });
  } else if (own_warp == 1) {
    Producer ring(shared.v_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) {
      each_step(job, [&](Step step) { load_keys(ring, shared.v, {maps.v, p.v}, job, step.first); });
    });
  } else if (own_warp == 2) {
    follow_jobs(shared.queue,
                query_loader<T>(p, params.fold, {maps.q, p.q}, shared.q, shared.q_pipeline));
  } else {
    Producer ring(shared.bias_pipeline);
    follow_jobs(shared.queue, [&](const Job& job) {
      if constexpr (kHas<C, kBias>) {
        if (!params.masks.bias.data) return;
        each_step(job, [&](Step step) {
          shared.bias.load(ring, params.masks.bias, maps.bias, job.sequence, job.head, job.first,
                           step.first);
        });
      }
    });
  }
}

template <class V>
struct MaskedForward : Forward<WithMasks<V>> {
  using Plain = Forward<WithMasks<V>>;
  static constexpr bool kOwnsKeys = false;
  static constexpr int kOwned = Plain::kQueries, kStreamed = Plain::kKeys;
  static_assert(kOwned == kMaskBlock, "A job lies in one row of a mask's blocks.");

  struct Storage : BiasStorage<MaskedForward>, Plain::Storage {
    Pipeline<BiasTilesOf<Plain>::kPanels> bias_pipeline;
    Step steps[Plain::kStages];
  };
};

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void masked_forward(const __grid_constant__ ForwardParams params,
                                                    const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kMaskedForward>();
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) {
    shared.initialise(false, false);
    shared.bias_pipeline.initialise(kWarpgroupWarps * C::kWarpgroups);
  }
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v);
  zero_idle_rows(shared.q, params.fold);
  pdl_wait_and_launch();
  specialise<C::kWarpgroups, kWalkRegisters>(
      [&](int own_warp) { produce_masked<C>(params, maps, shared, own_warp); },
      [&](int index) { ForwardConsumer<C>(params, shared, index).run(); });
}

static const bool kAdded =
    ThisUnit::each([]<class V>(V) { instantiate(masked_forward<MaskedForward<V>>); });

}  // namespace fa::hopper
