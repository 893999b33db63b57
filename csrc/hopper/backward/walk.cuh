// The producer of the masked and wide backward kernels. Each keeps the tiles of two tensors,
// streams the other two, and adds nothing atomically within a head:
//
//             owned a, b    streamed x, y    scores    their gradient    results
//   queries   Q, dO         K, V             a x^T     b y^T             dQ += dS x
//   keys      K, V          Q, dO            a x^T     b y^T             dK += dS x, dV += P y
//
// Where it owns keys the scores are transposed, so P and dS feed the next products as they are.
#pragma once

#include "hopper/backward/frame.cuh"
#include "hopper/backward/score_gradient.cuh"
#include "hopper/backward/walk_jobs.cuh"

namespace fa::hopper {

// Besides the fields of walk.cuh, C has the stages of x and y, and says whether it needs b at all.
template <class C>
struct WalkTiles {
  using T = typename C::Element;
  struct Nothing {};

  TileOf<T, C::kOwned, C::kHeadDim> a[1];
  TileOf<T, C::kStreamed, C::kHeadDim> x[C::kXStages];
  TileOf<T, C::kStreamed, C::kHeadDim> y[C::kYStages];
  std::conditional_t<C::kNeedsB, TileOf<T, C::kOwned, C::kHeadDim>, Nothing> b[1];
  // These arrive with x; with y; with x. The first two are for streamed queries.
  alignas(16) float lse[C::kXStages][C::kStreamed], minus_delta[C::kYStages][C::kStreamed];
  Step steps[C::kXStages];
  Pipeline<1> a_pipeline, b_pipeline;
  Pipeline<C::kXStages> x_pipeline;
  Pipeline<C::kYStages> y_pipeline;
  JobQueue queue;

  // So many warpgroups read each.
  FA_DEVICE void initialise(int of_owned, int of_x, int of_y) {
    a_pipeline.initialise(of_owned * kWarpgroupWarps);
    b_pipeline.initialise(of_owned * kWarpgroupWarps);
    x_pipeline.initialise(of_x * kWarpgroupWarps);
    y_pipeline.initialise(of_y * kWarpgroupWarps);
    queue.pipeline.initialise(2 * kWarpgroupWarps + kFollowerWarps);
  }
};

// Warps 0 to 2 load x, y and the owned tiles. Warp 3 calls serve_more(job).
template <class C, class ServeMore>
FA_DEVICE void produce_walk(const BackwardParams& params, const TensorMaps& maps,
                            WalkTiles<C>& tiles, int own_warp, ServeMore serve_more) {
  using T = typename C::Element;
  const Pass& p = params.pass;
  const Mapped q{maps.q, p.q}, dout{maps.out, params.dout}, k{maps.k, p.k}, v{maps.v, p.v};
  const auto stream = [&](const Job& job, Step step, auto& ring, auto& stages, Mapped from,
                          auto& stats, const float* stats_from) {
    if constexpr (C::kOwnsKeys) {
      load<T>(ring, stages, from, job.sequence.q, step.head, step.first, stats,
              stats_from + stats_start(params, job.sequence, step.head));
    } else {
      load<T>(ring, stages, from, job.sequence.k, p.group.divide(step.head), step.first);
    }
  };
  if (own_warp == 0) {
    Producer ring(tiles.x_pipeline);
    lead_jobs<false>(
        tiles.queue, params.schedule, [&] { return params.schedule.count; },
        [&](int index) { return plan_walk_job<C>(params, index); },
        [&](const Job& job) {
          steps_of<C>(params, job).each([&](Step step) {
            announce_step(ring, tiles.steps, step);
            stream(job, step, ring, tiles.x, C::kOwnsKeys ? q : k, tiles.lse, params.scratch.lse);
          });
        });
  } else if (own_warp == 1) {
    Producer ring(tiles.y_pipeline);
    follow_jobs(tiles.queue, [&](const Job& job) {
      steps_of<C>(params, job).each([&](Step step) {
        stream(job, step, ring, tiles.y, C::kOwnsKeys ? dout : v, tiles.minus_delta,
               params.scratch.minus_delta);
      });
    });
  } else if (own_warp == 2) {
    Producer a(tiles.a_pipeline), b(tiles.b_pipeline);
    follow_jobs(tiles.queue, [&](const Job& job) {
      if (job.tiles.count == 0) return;
      const Span& span = C::kOwnsKeys ? job.sequence.k : job.sequence.q;
      const int head = C::kOwnsKeys ? p.group.divide(job.head) : job.head;
      load<T>(a, tiles.a, C::kOwnsKeys ? k : q, span, head, job.first);
      if constexpr (C::kNeedsB) load<T>(b, tiles.b, C::kOwnsKeys ? v : dout, span, head, job.first);
    });
  } else {
    follow_jobs(tiles.queue, serve_more);
  }
}

// A thread's two owned rows, in a warpgroup's 64 from `first`.
template <bool OwnsKeys>
struct OwnedRows {
  FA_DEVICE OwnedRows(const BackwardParams& params, const Job& job, int first) {
    const Band band(params.pass, job.sequence);
    const int row = first + warpgroup_row(0);
    if constexpr (OwnsKeys) {
      mask = {{band.queries_of(row), band.queries_of(row + 8)}};
    } else {
      const QueryRow own[2] = {{row, job.head}, {row + 8, job.head}};
      mask = query_mask(band, own);
      stats = RowStats(params, job.sequence, own);
    }
  }

  // The LSE of each score's query, given those that came with a stage.
  FA_DEVICE auto lse(const float* streamed) const {
    if constexpr (OwnsKeys) {
      return ColumnStats(streamed);
    } else {
      return stats;
    }
  }

  // From dP to gain x dP - delta.
  template <int N>
  FA_DEVICE void subtract_delta(Accumulator<N>& grads, const float* streamed,
                                float gain = 1) const {
    if constexpr (OwnsKeys) {
      const ColumnStats minus_delta(streamed);
      grads.each([&](float& x, int r, int c) { x = x * gain + minus_delta(r, c); });
    } else {
      grads.each([&](float& x, int r, int) { x = x * gain - stats.delta[r]; });
    }
  }

  RowMask mask;
  RowStats stats;
};

}  // namespace fa::hopper
