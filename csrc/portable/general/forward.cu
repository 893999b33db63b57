// The forward for what the other portable kernels lack: a bias, a block mask, an FP8 cache, heads
// above size 256 and latent attention. Q stays in registers, and K and V stream through two stages.
#include "portable/cache_rows.cuh"
#include "portable/general/scores.cuh"
#include "portable/general/slices.cuh"
#include "portable/pages.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::portable {

template <class V>
struct GeneralForward : V {
  // In latent attention the wide product of the scores is qv V^T, and Q K^T is a narrow addition.
  static constexpr bool kLatent = V::kValueDim > V::kHeadDim;
  static constexpr GeneralTile kTile = general_forward_tile(V::kValueDim, kLatent);
  static constexpr int kSlices = kTile.slices, kSlice = V::kValueDim / kSlices;
  static constexpr int kQueries = kTile.owned(), kKeys = kTile.streamed;
  static constexpr int kThreads = 32 * kGeneralWarps;

  struct Stage {
    Tile<kKeys, 2 * V::kHeadDim> k;
    Tile<kKeys, 2 * V::kValueDim> v;
  };
  struct Plain {};
  struct Latent {
    Tile<kQueries, 2 * V::kHeadDim> narrow_q;
  };
  struct Storage : std::conditional_t<kLatent, Latent, Plain> {
    union {
      Stage stages[2];
      Tile<kQueries, 2 * V::kValueDim> q;  // on its way to the registers
    };
    PartialSums<kSlices, kKeys> partial;
  };
  static_assert(sizeof(Storage) <= kSmallSharedBytes, "One tile serves every GPU.");
};

// Row `key` of K or V. Only those in `seen` are read, since a page before a window may be freed.
FA_DEVICE SourceRow key_row(const Cache& cache, const Tensor& from, const Span& keys, int head,
                            Range seen, int key) {
  const int readable = clamp(key, seen.begin, seen.end - 1);
  const PagedRow at = cache.page_table ? look_up_page(cache, keys.batch, keys.start + readable)
                                       : PagedRow{keys.batch, keys.start + readable};
  const bool exists = has_page(cache, at.page);
  return {from.at(exists ? at.page : 0, at.row, head), exists && key == readable};
}

template <class C>
__global__ __launch_bounds__(C::kThreads) void general_forward(
    const __grid_constant__ ForwardParams params) {
  describe_kernel<C, Role::kGeneralForward>();
  using T = typename C::Element;
  constexpr int kKeys = C::kKeys, kSlices = C::kSlices, kThreads = C::kThreads;
  auto& shared = shared_storage<typename C::Storage>();
  const Pass& p = params.pass;
  const BlockMask& blocks = params.masks.blocks;

  const Work work = find_block_work(params, blockIdx.x);
  if (!work.exists) return;
  Sequence s = find_sequence(p, work.sequence);
  const Divisor& folded = params.masks.folded_heads;
  if (work.first >= s.q.length * folded.value) return;
  const FoldedQueries queries{folded, work.head, work.first};
  const int kv_head = p.group.divide(work.head * folded.value);
  const Band band(p, s);
  const Range keys = band.keys_of(queries.positions(0, C::kQueries));
  TileWalk<kKeys> walk(blocks, blocks.by_query, s.index, work.head * folded.value,
                       queries[0].position, part_of<kKeys>(keys, work.part));

  const int row = warp() / kSlices * 16, slice = warp() % kSlices;
  OperandOf<T, C::kSlice> q;
  if (!walk.done()) {
    if constexpr (C::kLatent) queries.load<kThreads>(shared.narrow_q, p.q, s.q, p.head_dim);
    queries.load<kThreads>(shared.q, C::kLatent ? params.qv : p.q, s.q,
                           C::kLatent ? p.value_dim : p.head_dim);
    cp_async_fence();
    const Range own_keys = part_of<kKeys>(keys, work.part);
    check_pages<kThreads>(params, s,
                          {max(own_keys.begin, keys.begin), min(own_keys.end, keys.end)});
    cp_async_wait<0>();
    __syncthreads();
    load_operand(q, slice_of<kSlices>(shared.q, slice), row);
  }

  const auto fetch = [&](auto& tile, const Tensor& from, int width, int unaligned_bytes) {
    const auto source_of = [&](int own, int further) {
      return key_row(p.cache, from, s.k, kv_head, keys, walk.step().first + own + further);
    };
    if (unaligned_bytes)
      return load_words<kThreads>(tile, params.fp8_cache, unaligned_bytes, source_of);
    params.fp8_cache ? load_tile<kThreads>(fp8_into(tile), width, source_of)
                     : load_tile<kThreads>(tile, width, source_of);
  };
  QueryRow own[2];
  queries.own_rows(own, row);
  const ScoreRows score_rows(p, params.masks, s, own);
  const Range inside = band.keys_of_all(queries.positions(row, row + 16));
  const bool has_rows = queries[row].position < s.q.length;
  const float k_descale = descale_of(params.k_descale, p, s.index, kv_head);
  const float v_descale = descale_of(params.v_descale, p, s.index, kv_head);
  Accumulator<C::kSlice> out[1] = {};
  Softmax softmax;

  // Each turn fetches one tile, and computes on the tile before.
  Step now;
  for (int stage = 0, computes = false; computes || !walk.done(); stage ^= 1) {
    cp_async_wait<0>();
    if (computes && params.fp8_cache) {
      widen_tile<T, kThreads>(shared.stages[stage ^ 1].k);
      widen_tile<T, kThreads>(shared.stages[stage ^ 1].v);
    }
    __syncthreads();
    const Step next = walk.step();
    const bool fetches = !walk.done();
    if (fetches) {
      fetch(shared.stages[stage].k, p.k, p.head_dim, p.cache.k_bytes);
      fetch(shared.stages[stage].v, p.v, p.value_dim, p.cache.v_bytes);
      cp_async_fence();
      walk.advance(blocks);
    }
    if (computes && has_rows) {
      auto& [k, v] = shared.stages[stage ^ 1];
      score_rows.prefetch(now.first, kKeys);
      Accumulator<kKeys> scores[1] = {};
      if constexpr (C::kLatent) {
        multiply_add<T, C::kSlice>(scores, registers(&q), rows(slice_of<kSlices>(v, slice)));
        if (params.fp8_cache) scores[0].each([&](float& x, int, int) { x *= v_descale; });
        if (slice == 0) {
          Accumulator<kKeys> narrow[1] = {};
          multiply_add<T, C::kHeadDim>(narrow, rows(shared.narrow_q, row), rows(k));
          scores[0].each([&](float& x, int r, int c) { x += narrow[0](r, c) * k_descale; });
        }
      } else {
        multiply_add<T, C::kSlice>(scores, registers(&q), rows(slice_of<kSlices>(k, slice)));
        if (params.fp8_cache) scores[0].each([&](float& x, int, int) { x *= k_descale; });
      }
      shared.partial.add_up(scores[0]);
      score_rows.apply<T>(scores[0], now.first, now.bitmap, !inside.holds(now.first, kKeys),
                          [](int, int, float) {});
      softmax.update(scores[0], Unscaled{}).apply(out[0]);
      score_rows.drop(scores[0], now.first);
      const OperandOf<T, kKeys> weights = to_operand<T>(scores[0]);
      multiply_add<T, kKeys>(out, registers(&weights), columns(slice_of<kSlices>(v, slice)));
    }
    now = next;
    computes = fetches;
  }

  const float gain = p.modifiers.dropout_gain * v_descale;
  Epilogue(params, s, work.part, own, softmax, gain)
      .write<T>(params, s, work.part, own, out[0], slice * C::kSlice);
}

static const bool kAdded =
    ThisUnit::each([]<class V>(V) { instantiate(general_forward<GeneralForward<V>>); });

}  // namespace fa::portable
