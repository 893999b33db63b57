// dK and dV for head sizes up to 128. Each warpgroup owns 64 keys. It computes the scores
// transposed, so that P and dS feed the next products straight from registers.
//
// The fused form also computes dQ: dS goes through shared memory, each warpgroup multiplies one
// 64 x 64 half, and a bulk reduction adds it to an fp32 buffer.
#pragma once

#include "hopper/key_jobs.cuh"
#include "hopper/score_gradient.cuh"
#include "hopper/tiles.h"

namespace fa::hopper {

template <class V, bool Fused>
struct BackwardKeys : V {
  using T = typename V::Element;
  static constexpr KeysTile kTile = keys_tile(V::kHeadDim, V::kModified, Fused);
  static constexpr int kQueries = kTile.queries, kKeys = 128, kThreads = 384;
  static constexpr bool kEarlyDv = kTile.early_dv, kDirect = kTile.direct;
  static_assert(!Fused || kQueries * ceil_div(V::kHeadDim, 64) == 128, "dQ has two 64 x 64 halves.");

  struct NoDq {};
  struct DqTiles {
    TileOf<T, kKeys, kQueries> ds[2];  // alternating, so that one barrier a step is enough
    float4 dq[8][kDirect ? 1 : 8][32];               // for each warp, eight pieces
  };
  struct Storage : std::conditional_t<Fused, DqTiles, NoDq> {
    KeyTiles<V, kQueries, kKeys, kTile.stages, kTile.k_stages> tiles;

    FA_DEVICE void initialise() { tiles.initialise(8); }
  };

  static FA_DEVICE void share_ds(TileOf<T, kKeys, kQueries>& tile, const OperandOf<T, kQueries>& ds) {
    FA_UNROLL for (int k = 0; k < kQueries / 16; ++k) {
      const auto& x = ds.x[k];
      cute::SM90_U32x4_STSM_N::copy(x[0], x[1], x[2], x[3], tile.down((warp() - 4) * 16, 32 * k));
    }
    publish_to_async_units();
  }

  static FA_DEVICE void add_dq(const BackwardParams& params, Storage& shared, const Sequence& s,
                               int head, int first, int column, const Accumulator<64>& dq) {
    const int position = first + warp() % 4 * 16;
    if constexpr (kDirect) {
      if (position < s.q.length) {
        float4* to = reinterpret_cast<float4*>(dq_pieces(params, s, head, position) + 16 * column) + lane();
        FA_UNROLL for (int i = 0; i < 8; ++i)
          asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" :: "l"(to + 32 * i), "f"(dq.x[4 * i]), "f"(dq.x[4 * i + 1]), "f"(dq.x[4 * i + 2]), "f"(dq.x[4 * i + 3]) : "memory");
      }
      return;
    }
    auto& pieces = shared.dq[warp() - 4];
    cute::tma_store_wait<0>();
    __syncwarp();
    FA_UNROLL for (int i = 0; i < 8; ++i) {
      pieces[i][lane()] = {dq.x[4 * i], dq.x[4 * i + 1], dq.x[4 * i + 2], dq.x[4 * i + 3]};
    }
    publish_to_async_units();
    __syncwarp();
    if (lane() == 0 && position < s.q.length) {
      start_reduction(dq_pieces(params, s, head, position) + 16 * column, pieces,
                      16 * min(64, V::kHeadDim - column) * sizeof(float));
    }
  }

  static FA_DEVICE void compute(const BackwardParams& params, Storage& shared, int index) {
    const Problem& p = params.problem;
    auto& tiles = shared.tiles;
    Reader k(tiles.k_gates);
    Reader v(tiles.v_gates);
    Reader q(tiles.q_gates);
    Reader dout(tiles.dout_gates);
    int ds_stage = 0;
    follow_jobs(tiles.queue, [&](const Job& job) {
      const RowMask mask = key_mask(p, job, job.first + 64 * index);
      Accumulator<V::kHeadDim> dk = {};
      Accumulator<V::kValueDim> dv = {};
      QueryWalk<kQueries> walk(p, job);
      if (!walk.done()) {
        k.wait();
        v.wait();
      }
      for (; !walk.done(); walk.advance()) {
        const int stage = q.wait(), first = walk.position();
        const ByColumn lse{tiles.lse[stage]}, delta{tiles.delta[stage]};
        Accumulator<kQueries> scores, grads;
        start_product<T, V::kHeadDim>(scores, rows(tiles.k[k.stage()], 64 * index), rows(tiles.q[stage]));
        dout.wait();
        start_product<T, V::kValueDim>(grads, rows(tiles.v[0], 64 * index), rows(tiles.dout[stage]));
        if constexpr (!V::kModified) {
          finish<1>(scores);
          to_weights(p, scores, mask, first, lse);
        }

        OperandOf<T, kQueries> weights;
        if constexpr (kEarlyDv) {
          weights = to_operand<T>(scores);
          start_adding<T, kQueries>(dv, weights, columns(tiles.dout[stage]));
        }
        finish<kEarlyDv ? 1 : 0>(scores, grads);
        if (walk.last()) v.release();
        to_score_gradients<V::kModified>(p, scores, grads, mask, first, lse, delta);
        auto ds = to_operand<T>(grads);
        if constexpr (!kEarlyDv) {
          weights = to_operand<T>(scores);
          pin(ds);
          start_adding<T, kQueries>(dv, weights, columns(tiles.dout[stage]));
        }
        if constexpr (Fused) share_ds(shared.ds[ds_stage], ds);
        start_adding<T, kQueries>(dk, ds, columns(tiles.q[stage]));

        if constexpr (Fused) {
          const int query_half = kQueries == 128 ? index : 0, dim_half = index - query_half;
          Accumulator<64> dq;
          meet(1);
          start_product<T, kKeys>(dq, columns(shared.ds[ds_stage], query_half),
                                  columns(tiles.k[k.stage()], dim_half));
          ds_stage ^= 1;
          finish<1>(dv, dk);
          dout.release();
          q.release();
          finish<0>(dq);
          add_dq(params, shared, job.sequence, walk.head(job), first + 64 * query_half, 64 * dim_half, dq);
        } else {
          finish<0>(dv, dk);
          dout.release();
          q.release();
        }
        if (walk.last()) k.release();
      }
      const int first = job.first + (warp() - 4) * 16;
      write_rows<T>(params.dk, job.sequence.k, job.head, first, 0, p.head_dim, dk, p.scale);
      write_rows<T>(params.dv, job.sequence.k, job.head, first, 0, p.value_dim, dv, 1);
    });
    if constexpr (Fused) cute::tma_store_wait<0>();
  }
};

}  // namespace fa::hopper
