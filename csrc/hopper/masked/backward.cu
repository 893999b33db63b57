// The Hopper backward with a bias or a block mask: one kernel for dQ, and then one for dK and dV.
// Each consumer owns 64 rows. In each step it
//   1. waits for x and y, and issues both products;
//   2. applies the masks and computes P, while the second runs unless a softcap may need it first;
//   3. computes dS, issues the products of its results, and releases x and y.
// Above size 128 the registers cannot hold dK and dV of 64 keys. So both consumers compute the
// scores of the same keys, and each keeps half of the columns.
#include "hopper/backward/keys_consumer.cuh"
#include "hopper/backward/walk.cuh"
#include "hopper/masked/masks.cuh"

namespace fa::hopper {

template <class V, bool OwnsKeys>
struct MaskedTiling
    : BackwardFrame<WithMasks<V>, OwnsKeys ? Role::kMaskedKeys : Role::kMaskedQueries> {
  static constexpr int kDim = V::kHeadDim;
  static constexpr bool kOwnsKeys = OwnsKeys, kNeedsB = true, kHalves = OwnsKeys && kDim > 128;
  // The registers hold the scores of 128 streamed rows only beside narrow results, and
  // transposed dropout is drawn for 64.
  static constexpr int kOwned = kHalves ? 64 : kMaskBlock,
                       kStreamed = kDim <= 64 && !(OwnsKeys && kHas<V, kModifiers>) ? 128 : 64;
  static constexpr int kQueries = OwnsKeys ? kStreamed : kOwned,
                       kKeys = OwnsKeys ? kOwned : kStreamed;
  static constexpr int kXStages = kDim <= 128 ? 3 : 2, kYStages = kDim <= 64                ? 3
                                                                  : kDim <= 128 || OwnsKeys ? 2
                                                                                            : 1;
};

// Applies the factors of publish_norms to transposed weights.
template <int N>
FA_DEVICE void normalise_columns(const BackwardParams& params, const Job& job, Step step,
                                 Accumulator<N>& weights) {
  const float* norms =
      params.scratch.norms + stats_start(params, job.sequence, step.head) + step.first;
  weights.each([&](float& x, int, int c) { x *= norms[fragment_column(c)]; });
}

// Which weights dropout keeps, in a warpgroup's 64 rows from `first`.
template <class C>
class StepDropout {
 public:
  FA_DEVICE StepDropout(const Pass& p, const Job& job, int first)
      : p_(p), job_(job), first_(first) {
    if constexpr (kHas<C, kDropout> && !C::kOwnsKeys) {
      const int row = first + warpgroup_row(0);
      const QueryRow own[2] = {{row, job.head}, {row + 8, job.head}};
      modifier_ = {p, job.sequence, own};
    }
  }

  // Transposed weights are dropped twice, so their bits are drawn ahead.
  FA_DEVICE void draw(Step step) {
    if constexpr (kHas<C, kDropout> && C::kOwnsKeys) {
      TransposedDropout dropout{};
      if (p_.modifiers.rng_state) {
        dropout.draw(p_, job_.sequence.index, step.head, step.first, first_ + warpgroup_row(0));
      }
      kept_ = {dropout.bits()};
    }
  }

  FA_DEVICE void drop(Accumulator<C::kStreamed>& values, Step step) const {
    if constexpr (kHas<C, kDropout>) {
      if constexpr (C::kOwnsKeys) {
        kept_.drop(p_, values);
      } else {
        modifier_.drop(p_, values, step.first);
      }
    }
  }

 private:
  const Pass& p_;
  const Job& job_;
  const int first_;
  ScoreModifier modifier_;
  KeptBits kept_;
};

template <class C>
FA_DEVICE void consume_masked(const BackwardParams& params, typename C::Storage& shared,
                              int index) {
  using T = typename C::Element;
  constexpr int kDim = C::kHeadDim, kStreamed = C::kStreamed, kColumns = kDim / (1 + C::kHalves);
  constexpr bool kModified = kHas<C, kModifiers>;
  const Pass& p = params.pass;
  const int own_row = C::kHalves ? 0 : 64 * index, own_column = C::kHalves ? kColumns * index : 0;
  auto& tiles = shared.tiles;
  Consumer a(tiles.a_pipeline), b(tiles.b_pipeline);
  Consumer x(tiles.x_pipeline);
  Consumer y(tiles.y_pipeline);
  MaskReader<typename C::Tiling> masks(params.masks, shared, index);
  follow_jobs(tiles.queue, [&](const Job& job) {
    const OwnedRows<C::kOwnsKeys> owned(params, job, job.first + own_row);
    StepDropout<C> dropout(p, job, job.first + own_row);
    Accumulator<kColumns> da = {}, db = {};
    float sums[2] = {};
    int left = uniform(job.tiles.count);
    if (left > 0) {
      a.wait();
      b.wait();
    }
    for (; left > 0; --left) {
      // The zero keeps the descriptors from staying in registers.
      const int own = own_row + (opaque(left) >> 31);
      Accumulator<kStreamed> scores, grads;
      // Loads from shared memory are slow during the products.
      const Step step = tiles.steps[x.wait()];
      const auto lse = owned.lse(tiles.lse[x.stage()]);
      order_memory();
      start_product<T, kDim>(scores, rows(tiles.a[0], own), rows(tiles.x[x.stage()]));
      start_product<T, kDim>(grads, rows(tiles.b[0], own), rows(tiles.y[y.wait()]));
      masks.expect(step, [&] {
        const int row = job.first + own_row + warpgroup_row(0);
        return RowPair{row, row + 8};
      });
      dropout.draw(step);
      const auto take_weights = [&](float scale) {
        scale = masks.apply(scores, scale);
        mask_and_exponentiate(scores, scale, owned.mask, step.first, lse);
        if constexpr (!C::kOwnsKeys) {
          if (kHas<C, kBias>) scores.each([&](float& weight, int r, int) { sums[r] += weight; });
        } else if (kHas<C, kBias> && params.scratch.norms && lse.clamps()) {
          normalise_columns(params, job, step, scores);
        }
      };
      if constexpr (!kModified) {
        finish<1>(scores);
        take_weights(p.scale);
      }
      finish<0>(scores, grads);
      if (left == 1) {
        a.release();
        b.release();
      }
      dropout.drop(grads, step);
      owned.subtract_delta(grads, tiles.minus_delta[y.stage()],
                           kModified ? p.modifiers.dropout_gain : 1);
      if constexpr (!C::kOwnsKeys) y.release();
      if constexpr (kModified) {
        const bool caps = p.modifiers.softcap > 0;
        if (caps) cap_with_gradients(p, scores, grads);
        take_weights(caps ? p.modifiers.softcap : p.scale);
      }
      grads.each([&](float& gradient, int r, int c) { gradient *= scores(r, c); });
      auto ds = to_operand<T>(grads);
      if constexpr (C::kOwnsKeys) {
        dropout.drop(scores, step);
        fence_registers(ds);
        start_adding<T, kStreamed>(db, to_operand<T>(scores),
                                   columns(tiles.y[y.stage()], own_column / 64));
      }
      start_adding<T, kStreamed>(da, ds, columns(tiles.x[x.stage()], own_column / 64));
      if constexpr (C::kOwnsKeys) {
        finish<0>(da, db);
        y.release();
      } else {
        finish<0>(da);
      }
      x.release();
    }

    const int first = job.first + own_row + threadIdx.x / 32 % 4 * 16;
    if constexpr (C::kOwnsKeys) {
      write_key_rows<T, KeyGradient::kDk>(params, job.sequence, job.head, first, own_column, da);
      write_key_rows<T, KeyGradient::kDv>(params, job.sequence, job.head, first, own_column, db);
    } else {
      const QueryRow own[2] = {{first + fragment_row(0), job.head},
                               {first + fragment_row(1), job.head}};
      if (kHas<C, kBias>) publish_norms(params, job.sequence, own, owned.stats, sums).apply(da);
      write_dq<T>(params, job.sequence.q, own, da);
    }
  });
}

template <class V, bool OwnsKeys>
struct MaskedBackward : MaskedTiling<V, OwnsKeys> {
  using Tiling = MaskedTiling<V, OwnsKeys>;

  struct Storage : BiasStorage<Tiling> {
    WalkTiles<Tiling> tiles;
    Pipeline<BiasTilesOf<Tiling>::kPanels> bias_pipeline;

    FA_DEVICE void initialise() {
      tiles.initialise(2, 2, 2);
      bias_pipeline.initialise(2 * kWarpgroupWarps);
    }
  };

  static FA_DEVICE void produce(const BackwardParams& params, const TensorMaps& maps,
                                Storage& shared, int own_warp) {
    const auto load_bias = [&, ring = Producer(shared.bias_pipeline)](const Job& job) mutable {
      if constexpr (kHas<Tiling, kBias>) {
        if (!params.masks.bias.data) return;
        steps_of<Tiling>(params, job).each([&](Step step) {
          shared.bias.load(ring, params.masks.bias, maps.bias, job.sequence, step.head,
                           OwnsKeys ? step.first : job.first, OwnsKeys ? job.first : step.first);
        });
      }
    };
    produce_walk(params, maps, shared.tiles, own_warp, load_bias);
  }

  static FA_DEVICE void consume(const BackwardParams& params, Storage& shared, int index) {
    consume_masked<MaskedBackward>(params, shared, index);
  }
};

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(backward<MaskedBackward<V, false>>);
  instantiate(backward<MaskedBackward<V, true>>);
  if constexpr (V::kHeadDim <= 128 && !V::kFeatures) {
    instantiate(backward<BackwardKeys<With<V, kBlockMask>, true>>);
  }
});

}  // namespace fa::hopper
