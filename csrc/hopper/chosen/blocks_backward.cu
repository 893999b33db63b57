// The backward over chosen blocks of 64 or more queries and keys: one kernel for dQ, which follows
// the indices, and one for dK and dV, which follows their inverse. Neither adds atomically within a
// head. The tensors a, b, x and y are those of backward/walk.cuh.
//
// Each of the two consumers owns 64 rows and is a team by itself, as in blocks_forward.cu. It has a
// producer warp for x and y, and one for a and b. In each step it
//   1. waits for x and y, and issues both products;
//   2. computes P while the second runs;
//   3. computes dS, issues the products of its results, and releases x and y.
#include "hopper/backward/walk.cuh"
#include "hopper/chosen/blocks.cuh"
#include "support/chosen/choosers.cuh"

namespace fa::hopper {

template <class V, bool OwnsKeys>
struct BlocksBackward : V {
  using Rows = TileOf<typename V::Element, 64, V::kHeadDim>;
  static constexpr Role kRole = OwnsKeys ? Role::kChosenBlocksKeys : Role::kChosenBlocksQueries;
  static constexpr bool kOwnsKeys = OwnsKeys;
  static constexpr int kQueries = 64, kKeys = kChosenKeys, kStages = V::kHeadDim <= 64 ? 4 : 2;
  static constexpr int kThreads = (kBackwardTeams + 1) * kWarpgroupThreads;

  struct Team {
    Rows a[1], b[1], x[kStages], y[kStages];
    // These arrive with x; with y; with x. The first two are for streamed queries.
    alignas(16) float lse[kStages][64], minus_delta[kStages][64];
    int firsts[kStages];
    Pipeline<1> a_pipeline, b_pipeline;
    Pipeline<kStages> x_pipeline, y_pipeline;
    JobQueue queue;

    FA_DEVICE void initialise() {
      a_pipeline.initialise(kWarpgroupWarps);
      b_pipeline.initialise(kWarpgroupWarps);
      x_pipeline.initialise(kWarpgroupWarps);
      y_pipeline.initialise(kWarpgroupWarps);
      queue.pipeline.initialise(kWarpgroupWarps + 1);
    }
  };
  struct Storage {
    Team teams[kBackwardTeams];
  };
};

// The tiles of queries that chose a job's keys, in rising order.
struct ChoosersWalk {
  const BlocksBackwardParams& params;
  const Job& job;

  template <class Visit>
  FA_DEVICE void rounds(Visit visit) const {
    const Pass& p = params.pass;
    const Choosers& choosers = params.choosers;
    const Range starts =
        tile_starts(Band(p, job.sequence).queries_of(Range{job.first, job.first + kChosenKeys}));
    if (starts.size() == 0) return;
    const int region = region_of(choosers, p.group.divide(job.head));
    const Range list =
        choosers_of(choosers, p, job.sequence, region, job.first >> choosers.key_shift);
    const int halves = params.indices.query_shift - 6;  // 1 if a block has two tiles
    FA_ROLLED for (int round = list.begin; round < list.end; round += 32 >> halves) {
      const int item = round + (lane() >> halves);
      int first = kNoKey;
      if (item < list.end) {
        first = ((items_of(choosers, region)[item].block << halves) + (lane() & halves)) * 64;
      }
      visit(starts.begin <= first && first < starts.end ? first : kNoKey);
    }
  }

  template <class Visit>
  FA_DEVICE void rounds_in_order(Visit visit) const {
    rounds(visit);
  }
};

template <class C>
FA_DEVICE auto walk_of(const BlocksBackwardParams& params, const Job& job) {
  if constexpr (C::kOwnsKeys) {
    return ChoosersWalk{params, job};
  } else {
    return ChosenWalk{params.pass, params.indices, job};
  }
}

// Its count of tiles is that of all steps.
template <class C>
FA_DEVICE Job plan_blocks_job(const BlocksBackwardParams& params, int index) {
  const Pass& p = params.pass;
  Job job;
  if constexpr (C::kOwnsKeys) {
    const Work work = find_work(params.schedule, p.keys, p.batch, index);
    if (!work.exists) return {};
    const Sequence s = find_sequence<kNoCache>(p, work.sequence);
    job = {work.first < s.k.length, s, work.head * params.members, work.first};
  } else {
    job = find_chosen_job<kNoCache>(p, params.schedule, params.fold, index);
  }
  if (!job.exists) return job;
  job.tiles.count = count_steps(walk_of<C>(params, job)) * (C::kOwnsKeys ? params.members : 1);
  return job;
}

template <class C>
FA_DEVICE void stream_blocks(const BlocksBackwardParams& params, const TensorMaps& maps,
                             typename C::Team& team, int index) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  Producer x(team.x_pipeline), y(team.y_pipeline);
  const auto serve = [&](const Job& job) {
    if (job.tiles.count == 0) return;
    const Span& span = C::kOwnsKeys ? job.sequence.q : job.sequence.k;
    const int head = C::kOwnsKeys ? job.head : p.group.divide(job.head);
    const Place x_at(C::kOwnsKeys ? p.q : p.k, span, 0, head);
    const Place y_at(C::kOwnsKeys ? params.dout : p.v, span, 0, head);
    const int64_t first_stats = stats_start(params, job.sequence, head);
    each_step(walk_of<C>(params, job), [&](int first) {
      if constexpr (C::kOwnsKeys) {
        FA_ROLLED for (int member = 0; member < params.members; ++member) {
          const int64_t stats = first_stats + member * params.scratch.stats_rows + first;
          load_step<T>(x, team.x, maps.q, x_at.further(0, member), first,
                       {team.firsts, team.lse, params.scratch.lse + stats});
          load_step<T>(y, team.y, maps.out, y_at.further(0, member), first,
                       {nullptr, team.minus_delta, params.scratch.minus_delta + stats});
        }
      } else {
        load_step<T>(x, team.x, maps.k, x_at, first, {team.firsts});
        load_step<T>(y, team.y, maps.v, y_at, first);
      }
    });
  };
  lead_team(
      team.queue, params.schedule, index, [&](int job) { return plan_blocks_job<C>(params, job); },
      serve);
}

template <class C>
FA_DEVICE void load_owned(const BackwardParams& params, const TensorMaps& maps,
                          typename C::Team& team) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  const Mapped q{maps.q, p.q}, dout{maps.out, params.dout}, k{maps.k, p.k}, v{maps.v, p.v};
  Producer a(team.a_pipeline), b(team.b_pipeline);
  follow_jobs(team.queue, [&](const Job& job) {
    if (job.tiles.count == 0) return;
    const Span& span = C::kOwnsKeys ? job.sequence.k : job.sequence.q;
    const int head = C::kOwnsKeys ? p.group.divide(job.head) : job.head;
    load<T>(a, team.a, C::kOwnsKeys ? k : q, span, head, job.first);
    load<T>(b, team.b, C::kOwnsKeys ? v : dout, span, head, job.first);
  });
}

// The tile a or b of a job. Products of 64 x 64 from two tiles take all the bandwidth of shared
// memory, so it moves to registers where only one result needs those.
template <class C>
class Kept {
 public:
  FA_DEVICE Kept(typename C::Rows& tile, Consumer<1>& ring) : tile_(tile), ring_(ring) {
    ring.wait();
    if constexpr (!C::kOwnsKeys) {
      load_operand(registers_, tile, threadIdx.x / 32 % 4 * 16);
      fence_async_proxy();
      ring.release();
    }
  }

  FA_DEVICE void start(Accumulator<64>& product, const typename C::Rows& streamed, int steps_left) {
    using T = typename C::Element;
    if constexpr (C::kOwnsKeys) {
      // The zero keeps the descriptors from staying in registers.
      start_product<T, C::kHeadDim>(product, rows(tile_, opaque(steps_left) >> 31), rows(streamed));
    } else {
      start_product<T, C::kHeadDim>(product, renewed(registers_, steps_left), rows(streamed));
    }
  }

  FA_DEVICE void after_last_product() {
    if constexpr (C::kOwnsKeys) ring_.release();
  }

 private:
  const typename C::Rows& tile_;
  Consumer<1>& ring_;
  OperandOf<typename C::Element, C::kHeadDim> registers_;
};

template <class C>
FA_DEVICE void consume_blocks(const BackwardParams& params, typename C::Team& team) {
  using T = typename C::Element;
  Consumer a_ring(team.a_pipeline), b_ring(team.b_pipeline);
  Consumer x(team.x_pipeline), y(team.y_pipeline);
  follow_jobs(team.queue, [&](const Job& job) {
    Accumulator<C::kHeadDim> da = {}, db = {};
    if (int left = uniform(job.tiles.count); left > 0) {
      const OwnedRows<C::kOwnsKeys> owned(params, job, job.first);
      Kept<C> a(team.a[0], a_ring), b(team.b[0], b_ring);
      do {
        Accumulator<64> scores, grads;
        const int stage = x.wait(), first = team.firsts[stage];
        const auto lse = owned.lse(team.lse[stage]);
        a.start(scores, team.x[stage], left);
        b.start(grads, team.y[y.wait()], left);
        finish<1>(scores);
        to_weights(params.pass, scores, owned.mask, first, lse);
        finish<0>(scores, grads);
        if (left == 1) a.after_last_product(), b.after_last_product();
        owned.subtract_delta(grads, team.minus_delta[stage]);
        if constexpr (!C::kOwnsKeys) y.release();
        grads.each([&](float& gradient, int r, int c) { gradient *= scores(r, c); });
        auto ds = to_operand<T>(grads);
        if constexpr (C::kOwnsKeys) {
          fence_registers(ds);
          start_adding<T, 64>(db, to_operand<T>(scores), columns(team.y[stage]));
        }
        start_adding<T, 64>(da, ds, columns(team.x[stage]));
        if constexpr (C::kOwnsKeys) {
          finish<1>(db);
          y.release();
        }
        finish<0>(da);
        x.release();
      } while (--left > 0);
    }

    const int first = job.first + threadIdx.x / 32 % 4 * 16;
    if constexpr (C::kOwnsKeys) {
      write_key_rows<T, KeyGradient::kDk>(params, job.sequence, job.head, first, 0, da);
      write_key_rows<T, KeyGradient::kDv>(params, job.sequence, job.head, first, 0, db);
    } else {
      write_rows<T>(params.dq, job.sequence.q, job.head, first, 0, params.pass.head_dim, da,
                    params.pass.scale);
    }
  });
}

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void blocks_backward(
    const __grid_constant__ BlocksBackwardParams params, const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, C::kRole>();
  auto& teams = shared_storage<typename C::Storage>().teams;
  if (threadIdx.x < kBackwardTeams) teams[threadIdx.x].initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v, maps.out);
  pdl_wait_and_launch();
  specialise<kBackwardTeams, kWalkRegisters>(
      [&](int own_warp) {
        const int team = own_warp % kBackwardTeams;
        own_warp == team ? stream_blocks<C>(params, maps, teams[team], team)
                         : load_owned<C>(params, maps, teams[team]);
      },
      [&](int team) { consume_blocks<C>(params, teams[team]); });
}

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(blocks_backward<BlocksBackward<V, false>>);
  instantiate(blocks_backward<BlocksBackward<V, true>>);
});

}  // namespace fa::hopper
