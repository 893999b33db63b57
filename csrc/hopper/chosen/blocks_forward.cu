// The forward over chosen blocks of keys, up to head size 128. Where a row of indices serves only
// 64 rows, no two warpgroups read the same keys. So each is a team by itself, with its own jobs,
// ring of tiles and producer warp, and the three cover each other's softmax. Otherwise two
// warpgroups are one team, and halve the loads, which are the limit.
//
// A job's Q passes through the ring into registers, and then K and V do by turns. In each step a
// consumer
//   1. waits for K, computes S = Q K^T, and releases K;
//   2. computes the weights P;
//   3. waits for V, computes O += P V, and releases V.
#include "hopper/chosen/blocks.cuh"
#include "hopper/forward/pages.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class V, int Teams, int Members>
struct BlocksForward : V {
  using T = typename V::Element;
  static constexpr int kTeams = Teams, kMembers = Members, kWarpgroups = Teams * Members;
  static constexpr int kQueries = 64 * Members, kKeys = kChosenKeys;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kStages = Teams > 1 && V::kHeadDim > 64 ? 4 : 8;

  struct Team {
    TileOf<T, 64, V::kHeadDim> tiles[kStages];
    int firsts[kStages];  // the first key of a tile of K
    Pipeline<kStages> pipeline;
    JobQueue queue;
  };
  struct Storage {
    Team teams[Teams];
  };
};

template <class C>
FA_DEVICE void produce_blocks(const ChosenForwardParams& params, const TensorMaps& maps,
                              typename C::Team& team, int index) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  Producer ring(team.pipeline);
  const auto plan = [&](int index) {
    Job job = find_chosen_part(params, index);
    if (job.exists) job.tiles.count = count_steps(ChosenWalk{p, params.indices, job});
    return job;
  };
  lead_team(team.queue, params.schedule, index, plan, [&](const Job& job) {
    if (job.tiles.count == 0) return;
    FA_ROLLED for (int member = 0; member < C::kMembers; ++member) {
      load<T>(ring, team.tiles, maps.q, QueryTile{job, p, params.fold}.place(p.q, member),
              params.fold.rows, kEvictFirst);
    }
    const ChosenWalk walk(p, params.indices, job);
    const int head = p.group.divide(job.head);
    if (!p.cache.page_table) {
      const Place k(p.k, job.sequence.k, 0, head), v(p.v, job.sequence.k, 0, head);
      return each_step(walk, [&](int key) {
        load_step<T>(ring, team.tiles, maps.k, k, key, {team.firsts});
        load_step<T>(ring, team.tiles, maps.v, v, key);
      });
    }
    each_step(walk, [&](int key) {
      int& first = team.firsts[ring.wait()];
      if (lane() == 0) first = key;
      const auto load_paged = [&](Mapped from) {
        load_pages<T>(ring, team.tiles, from, p.cache, params.page_box, job, head, key,
                      kEvictNormal);
      };
      load_paged({maps.k, p.k});
      load_paged({maps.v, p.v});
    });
  });
}

// TMA has not written the idle rows, so they become zeros here.
template <class C>
FA_DEVICE auto take_queries(typename C::Team& team, Consumer<C::kStages>& ring, int member,
                            const Fold& fold) {
  OperandOf<typename C::Element, C::kHeadDim> q;
  const int own = Consumer(team.pipeline, ring.passed() + member).wait();
  load_operand(q, team.tiles[own], threadIdx.x / 32 % 4 * 16);
  FA_UNROLL for (auto& step : q.x) {
    FA_UNROLL for (int i = 0; i < 4; ++i) step[i] = warpgroup_row(i % 2) < fold.rows ? step[i] : 0;
  }
  fence_async_proxy();
  FA_UNROLL for (int i = 0; i < C::kMembers; ++i) {
    ring.wait();
    ring.release();
  }
  return q;
}

template <class C>
FA_DEVICE void consume_blocks(const ForwardParams& params, typename C::Team& team, int member) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  Consumer ring(team.pipeline);
  follow_jobs(team.queue, [&](const Job& job) {
    const QueryTile tile{job, p, params.fold};
    QueryRow own[2];
    Accumulator<C::kValueDim> out = {};
    Softmax softmax;
    if (int left = uniform(job.tiles.count); left > 0) {
      tile.own_rows(own, member);
      const RowMask mask = query_mask(Band(p, job.sequence), own);
      auto q = take_queries<C>(team, ring, member, params.fold);
      do {
        Accumulator<C::kKeys> scores;
        start_product<T, C::kHeadDim>(scores, renewed(q, left), rows(team.tiles[ring.wait()]));
        const int key = team.firsts[ring.stage()];
        const bool whole = __all_sync(kAllLanes, mask.sees_all(key, C::kKeys));
        finish<0>(scores);
        ring.release();
        if (!whole) mask.hide(scores, key);
        softmax.update_lazily(scores, p.scale * kLog2e,
                              [&](const RowFactors& factors) { factors.apply(out); });
        auto weights = to_operand<T>(scores);
        start_adding<T, C::kKeys>(out, weights, columns(team.tiles[ring.wait()]));
        finish<0>(out);
        ring.release();
      } while (--left > 0);
    }
    tile.own_rows<true>(own, member);
    write_output<T>(params, job.sequence, job.part, own, out, softmax, 1);
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void blocks_forward(
    const __grid_constant__ ChosenForwardParams params, const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kChosenBlocksForward>();
  auto& teams = shared_storage<typename C::Storage>().teams;
  if (threadIdx.x < C::kTeams) {
    teams[threadIdx.x].pipeline.initialise(C::kMembers * kWarpgroupWarps);
    teams[threadIdx.x].queue.pipeline.initialise(C::kMembers * kWarpgroupWarps);
  }
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v);
  pdl_wait_and_launch();
  specialise<C::kWarpgroups, C::kWarpgroups == 2 ? 56 : 32>(
      [&](int own_warp) {
        if (own_warp < C::kTeams) produce_blocks<C>(params, maps, teams[own_warp], own_warp);
      },
      [&](int index) {
        consume_blocks<C>(params, teams[index / C::kMembers], index % C::kMembers);
      });
}

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(blocks_forward<BlocksForward<V, kForwardTeams, 1>>);
  instantiate(blocks_forward<BlocksForward<V, 1, 2>>);
});

}  // namespace fa::hopper
