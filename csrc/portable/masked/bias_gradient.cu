// The bias's gradient, which is that of the scores, summed over the axes that are broadcast. A
// block owns one tile of it, and computes again every tile of scores that adds to that. Where such
// tiles are few, several blocks share one, and a second launch adds their parts in order. So it
// needs no atomics. It takes the head size at run time, and follows any family's backward.
#include "portable/general/scores.cuh"
#include "portable/load.cuh"
#include "portable/mma.cuh"
#include "shared/instances.cuh"
#include "support/params.h"

namespace fa::portable {

// Finding and loading a tile is much of a warp's work, so each has 16 whole rows.
template <class V>
struct BiasGradient : V {
  static constexpr int kQueries = 64, kKeys = 64, kDepth = 64, kThreads = 128;

  struct Stage {
    Tile<64, 2 * kDepth> q, k, dout, v;
  };
  union Storage {
    Stage stages[2];
    float total[kQueries][kKeys + 1];
  };
};

// The tiles of scores that a block sums, less those that are hidden, in slices of the head size.
template <class C>
class Slices {
 public:
  FA_DEVICE Slices(const BiasGradientParams& params, Coordinates owned, int part)
      : params_(&params),
        owned_(owned),
        index_(part * params.each - 1),
        end_(min((part + 1) * params.each, params.summed.count)) {
    find_tile();
  }

  FA_DEVICE bool done() const { return index_ >= end_; }
  FA_DEVICE int width() const { return max(params_->pass.head_dim, params_->pass.value_dim); }
  FA_DEVICE bool ends_tile() const { return depth + C::kDepth >= width(); }

  FA_DEVICE void advance() {
    if (ends_tile()) return find_tile();
    depth += C::kDepth;
  }

  Sequence s;
  int head, query, key, bitmap, depth;
  bool at_edge;

 private:
  FA_DEVICE void find_tile() {
    const Pass& p = params_->pass;
    const BlockMask& blocks = params_->masks.blocks;
    depth = 0;
    FA_ROLLED while (++index_ < end_) {
      const Coordinates more = unravel(index_, params_->summed);
      s = find_sequence<kNoCache>(p, owned_.sequence + more.sequence);
      head = owned_.head + more.head;
      query = (owned_.query + more.query) * C::kQueries, key = (owned_.key + more.key) * C::kKeys;
      const Range seen = Band(p, s).keys_of(Range{query, query + C::kQueries});
      const TileWalk<C::kKeys> walk(blocks, blocks.by_query, s.index, head, query,
                                    {max(seen.begin, key), min(seen.end, key + C::kKeys)});
      bitmap = walk.step().bitmap;
      at_edge = !Band(p, s).keys_of_all(Range{query, query + C::kQueries}).holds(key, C::kKeys);
      if (query < s.q.length && !walk.done()) return;
    }
  }

  const BiasGradientParams* params_;
  Coordinates owned_;
  int index_, end_;
};

template <class C>
FA_DEVICE void fetch(const BackwardParams& params, typename C::Stage& stage, const Slices<C>& at) {
  const Pass& p = params.pass;
  const auto load = [&](auto& to, Tensor from, const Span& span, int head, int first, int width) {
    from.data += 2 * at.depth;
    load_rows<C::kThreads>(to, from, span, head, first, width - at.depth);
  };
  const int kv_head = p.group.divide(at.head);
  load(stage.q, p.q, at.s.q, at.head, at.query, p.head_dim);
  load(stage.k, p.k, at.s.k, kv_head, at.key, p.head_dim);
  load(stage.dout, params.dout, at.s.q, at.head, at.query, p.value_dim);
  load(stage.v, p.v, at.s.k, kv_head, at.key, p.value_dim);
  cp_async_fence();
}

// The short backward has no scratch, so these come from the call's own tensors.
FA_DEVICE RowStats given_stats(const BackwardParams& params, const Span& q,
                               const QueryRow (&rows)[2]) {
  RowStats stats;
  FA_UNROLL for (int r = 0; r < 2; ++r) {
    const int64_t index = lse_index(params.pass, q, rows[r].position, rows[r].head);
    stats.lse[r] = rows[r].position < q.length ? params.pass.lse[index] : infinity();
    stats.delta[r] = rows[r].position < q.length ? params.delta[index] : 0;
  }
  return stats;
}

// Each turn fetches one slice, and computes on the slice before.
template <class C>
FA_DEVICE void add_score_gradients(const BackwardParams& params, typename C::Storage& shared,
                                   Slices<C> next, Accumulator<C::kKeys>& total) {
  using T = typename C::Element;
  const int row = 16 * warp();
  Accumulator<C::kKeys> scores[1] = {}, grads[1] = {};
  if (!next.done()) fetch<C>(params, shared.stages[0], next);
  FA_ROLLED for (int stage = 0; !next.done(); stage ^= 1) {
    const Slices<C> now = next;
    const QueryRow own[2] = {{now.query + row + fragment_row(0), now.head},
                             {now.query + row + fragment_row(1), now.head}};
    RowStats stats = given_stats(params, now.s.q, own);
    if (now.ends_tile()) BiasRows(params.masks.bias, now.s, own, now.key).prefetch(C::kKeys);
    next.advance();
    cp_async_wait<0>();
    __syncthreads();
    if (!next.done()) fetch<C>(params, shared.stages[stage ^ 1], next);
    auto& [q, k, dout, v] = shared.stages[stage];
    FA_UNROLL for (int at = 0; at < C::kDepth; at += 32) {
      if (at > 0 && now.depth + at >= now.width()) break;
      multiply_add<T, 32>(scores, rows(q, row, at), rows(k, 0, at));
      multiply_add<T, 32>(grads, rows(dout, row, at), rows(v, 0, at));
    }
    if (!now.ends_tile()) continue;
    stats.encode();
    float sums[2] = {};
    ScoreRows(params.pass, params.masks, now.s, own)
        .differentiate<T, false>(scores[0], grads[0], stats, now.key, now.bitmap, now.at_edge,
                                 sums);
    normalise(params, now.s, own, stats, grads[0]);
    total.each([&](float& x, int r, int c) { x += grads[0](r, c); });
    scores[0].fill(0);
    grads[0].fill(0);
  }
}

// A thread's values of a part lie in fours, as in its registers.
template <class C>
FA_DEVICE float4& partial_values(const BiasGradientParams& params, int block, int i) {
  return reinterpret_cast<float4*>(
      params.partial_tiles)[(int64_t{block} * C::kKeys / 8 + i) * C::kThreads + threadIdx.x];
}

template <class C>
FA_DEVICE void add_parts(const BiasGradientParams& params, Accumulator<C::kKeys>& total) {
  _Pragma("unroll 4") for (int part = 0; part < params.parts; ++part) {
    FA_UNROLL for (int i = 0; i < C::kKeys / 8; ++i) {
      const auto [a, b, c, d] =
          partial_values<C>(params, part * params.owned.count + blockIdx.x, i);
      float* x = total.x + 4 * i;
      x[0] += a, x[1] += b, x[2] += c, x[3] += d;
    }
  }
}

// Sums a tile over its broadcast axes, and writes it.
template <class C>
FA_DEVICE void write_tile(const BackwardParams& params, typename C::Storage& shared,
                          Coordinates tile) {
  const Pass& p = params.pass;
  const Bias& to = params.dbias;
  const int query = tile.query * C::kQueries, column = threadIdx.x % C::kKeys;
  const int key = tile.key * C::kKeys + column;
  const int height = to.query_stride ? 1 : C::kQueries, width = to.key_stride ? 1 : C::kKeys;
  if (column + width > C::kKeys || key >= p.keys.rows) return;
  const int rows = min(C::kQueries + 1 - height, p.queries.rows - query);
  char* const top = to.at(tile.sequence, tile.head, query, key);
  FA_ROLLED for (int row = threadIdx.x / C::kKeys; row < rows; row += C::kThreads / C::kKeys) {
    float sum = shared.total[row][column];
    FA_ROLLED for (int i = 1; i < height * width; ++i) {
      sum += shared.total[row + i / width][column + i % width];
    }
    char* place = top + row * to.query_stride;
    if (to.element == FA_FP32) {
      *reinterpret_cast<float*>(place) = sum;
    } else {
      *reinterpret_cast<typename C::Element*>(place) = typename C::Element(sum);
    }
  }
}

template <class C>
__global__ __launch_bounds__(C::kThreads, 3) void bias_gradient(
    const __grid_constant__ BiasGradientParams params) {
  describe_kernel<C, Role::kBiasGradient>();
  auto& shared = shared_storage<typename C::Storage>();
  // Blocks in flight sum the same rows, and so share them in L2.
  const int part = blockIdx.x / params.owned.count;
  const Coordinates own = unravel(blockIdx.x - part * params.owned.count, params.owned);
  Accumulator<C::kKeys> total = {};
  if (params.adds_parts) {
    add_parts<C>(params, total);
  } else {
    add_score_gradients<C>(params, shared, {params, own, part}, total);
    if (params.parts > 1) {
      FA_UNROLL for (int i = 0; i < C::kKeys / 8; ++i) {
        const float* x = total.x + 4 * i;
        partial_values<C>(params, blockIdx.x, i) = {x[0], x[1], x[2], x[3]};
      }
      return;
    }
  }
  __syncthreads();
  const int row = 16 * warp();
  total.each(
      [&](float& x, int r, int c) { shared.total[row + fragment_row(r)][fragment_column(c)] = x; });
  __syncthreads();
  write_tile<C>(params, shared, own);
}

static const bool kAdded =
    ThisUnit::each([]<class V>(V) { instantiate(bias_gradient<BiasGradient<V>>); });

}  // namespace fa::portable
