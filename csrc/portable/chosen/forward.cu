// The forward for indices. A block takes query rows that share their keys, keeps Q in registers,
// and gathers K and V through its stages.
//
// With few rows, each warp streams keys of its own, with no barrier across the block, and the warps
// join their results at the end. With many, the warps divide the rows and share the keys.
#include "portable/chosen/gather.cuh"
#include "portable/chosen/queries.cuh"
#include "portable/chosen/tiles.h"
#include "portable/general/slices.cuh"
#include "portable/join.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::portable {

// What a block works on. It lies in shared memory, since the loop has no registers for it.
struct ChosenJob {
  Sequence s;
  Work work;
  Range seen;  // by any of its queries
  int first_slot, steps;
  // In latent attention the narrow product gets the first, and then the whole score the second.
  float narrow_descale, score_descale, v_descale;
};

template <class V, int Rows>
struct ChosenForward : V {
  static constexpr bool kFew = Rows == kFewRows, kLatent = V::kValueDim > V::kHeadDim;
  static constexpr ChosenForwardTile kTile = chosen_forward_tile(Rows, V::kValueDim, kLatent);
  static constexpr int kWarps = kTile.warps, kThreads = 32 * kWarps, kStages = kTile.stages;
  static constexpr int kSlices = kTile.slices, kSlice = V::kValueDim / kSlices;
  static constexpr int kStreams = kFew ? kWarps : 1;
  static constexpr int kQueries = Rows, kKeys = kStreams * kTile.keys;

  using Stage = GatheredKeys<kTile.keys, V::kHeadDim, V::kValueDim>;
  union Stream {
    Stage stages[kStages];
    WarpVectors<kSlice> result;
  };
  struct Storage {
    Stream streams[kStreams];
    PartialSums<kSlices, kTile.keys> partial;
    alignas(8) int keys[kStreams][kStages][kTile.keys];
    ChosenJob job;
  };
  static_assert(sizeof(Storage) <= kSmallSharedBytes, "One tile serves every GPU.");
};

// A warp's slice of Q. In latent attention the wide product of the scores is qv V^T, and Q K^T is
// a narrow addition.
template <class C>
class QueryOperand {
  using T = typename C::Element;
  static constexpr int kNarrow = C::kLatent ? C::kHeadDim / C::kSlices : 16;

 public:
  FA_DEVICE QueryOperand(const ForwardParams& params, const ChosenQueries& queries, int row,
                         int slice) {
    const Pass& p = params.pass;
    QueryRow own[2];
    queries.own_rows(own, row);
    if constexpr (C::kLatent) queries.load(narrow_, p.q, own, slice * kNarrow, p.head_dim);
    queries.load(wide_, C::kLatent ? params.qv : p.q, own, slice * C::kSlice,
                 C::kLatent ? p.value_dim : p.head_dim);
  }

  // The slice's part of the products.
  template <int Keys>
  FA_DEVICE void multiply(Accumulator<Keys> (&scores)[1], typename C::Stage& stage, int slice,
                          float narrow_descale) const {
    if constexpr (C::kLatent) {
      multiply_add<T, kNarrow>(scores, registers(&narrow_), rows(stage.k, 0, slice * kNarrow));
      scores[0].each([&](float& x, int, int) { x *= narrow_descale; });
    }
    auto& wide = slice_of<C::kSlices>(stage.values(!C::kLatent), slice);
    multiply_add<T, C::kSlice>(scores, registers(&wide_), rows(wide));
  }

 private:
  OperandOf<T, C::kSlice> wide_;
  OperandOf<T, kNarrow> narrow_;
};

// Whether the block has a job.
template <class C>
FA_DEVICE bool find_job(const ChosenForwardParams& params, ChosenJob& job) {
  const Pass& p = params.pass;
  const Divisor& parts = params.partials.fixed_parts;
  const int index = parts.divide(blockIdx.x);
  Work work = find_work(params.schedule, p.queries, p.batch, index);
  if (!work.exists) return false;
  const Sequence s = find_sequence(p, work.sequence);
  // A filler has no room for partial results.
  const Split split =
      is_filler(s.index, p.batch) ? Split{1} : fixed_split(params, s.index, s.q.length);
  work.part = {int(blockIdx.x) - index * parts.value, split.parts, split.first_row};
  const ChosenQueries queries(p, params.gathering, s.q, work);
  if (!queries.has(0) || work.part.index >= work.part.count) return false;

  const Range seen = Band(p, s).keys_of(queries.positions(0, C::kQueries));
  const TileRange all{0, ceil_div(count_slots(params.gathering.indices, seen), C::kKeys)};
  const TileRange own = all.part<C::kKeys>(work.part.index, work.part.count);
  const float k_descale = descale_of(params.k_descale, p, s.index, work.head);
  const float v_descale = descale_of(params.v_descale, p, s.index, work.head);
  const float wide = !C::kLatent ? k_descale : v_descale != 0 ? v_descale : 0x1p-60f;
  if (threadIdx.x == 0) {
    job = {s, work, seen, own.begin, own.count, __fdividef(k_descale, wide), wide, v_descale};
  }
  __syncthreads();
  return true;
}

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void chosen_forward(
    const __grid_constant__ ChosenForwardParams params) {
  describe_kernel<C, Role::kChosenForward>();
  using T = typename C::Element;
  constexpr int kStages = C::kStages, kKeys = C::Stage::kKeys;
  auto& shared = shared_storage<typename C::Storage>();
  const Pass& p = params.pass;
  const Gathering& gathering = params.gathering;
  pdl_wait_and_launch();
  if (!find_job<C>(params, shared.job)) return;

  const ChosenJob& job = shared.job;
  const Sequence& s = job.s;
  const ChosenQueries queries(p, gathering, s.q, job.work);
  const int stream = C::kFew ? warp() : 0;
  const int row = C::kFew ? 0 : warp() / C::kSlices * 16, slice = warp() % C::kSlices;
  auto& stages = shared.streams[stream].stages;
  auto& keys = shared.keys[stream];
  const QueryOperand<C> q(params, queries, row, slice);
  Gather<typename C::Stage, C::kWarps / C::kStreams, true> gather(
      p, gathering, s, queries[0].position, job.work.head, job.seen,
      job.first_slot + stream * kKeys, C::kKeys);
  const ChosenScores score_rows(p, s, queries, row);
  const bool has_rows = queries.has(row);
  Accumulator<C::kSlice> out[1] = {};
  Softmax softmax;

  // Each turn fetches into the stage that the turn before has used.
  for (int step = 1 - kStages, free = 0; step < job.steps; ++step) {
    const int stage = free + 1 == kStages ? 0 : free + 1;
    const auto land = [&] {
      cp_async_wait<C::kFew ? kStages - 1 : kStages - 2>();
      if (params.fp8_cache && step >= 0) gather.template widen<T>(stages[stage]);
    };
    if constexpr (!C::kFew) land();
    C::kFew ? __syncwarp() : __syncthreads();
    if (step + kStages - 1 < job.steps) gather.fetch(stages[free], keys[free], params.fp8_cache);
    cp_async_fence();
    if constexpr (C::kFew) land(), __syncwarp();
    free = stage;
    if (step < 0 || !has_rows || names_nothing<kKeys>(keys[stage])) continue;

    Accumulator<kKeys> scores[1] = {};
    q.multiply(scores, stages[stage], slice, job.narrow_descale);
    shared.partial.add_up(scores[0]);
    score_rows.apply(scores[0], keys[stage], job.score_descale, [](int, int, float) {});
    softmax.update_lazily(scores[0], 1, [&](const RowFactors& by) { by.apply(out[0]); });
    score_rows.draw<kKeys>(keys[stage]).drop(p, scores[0]);
    const OperandOf<T, kKeys> weights = to_operand<T>(scores[0]);
    auto& v = slice_of<C::kSlices>(stages[stage].values(gathering.k_is_v), slice);
    multiply_add<T, kKeys>(out, registers(&weights), columns(v));
  }

  const auto write = [&](const auto& columns, int first) {
    QueryRow own[2];
    queries.own_rows(own, row);
    Epilogue(params, s, job.work.part, own, softmax, p.modifiers.dropout_gain * job.v_descale)
        .write<T>(params, s, job.work.part, own, columns, first);
  };
  if constexpr (C::kFew) {
    constexpr int kOwn = C::kValueDim / C::kWarps;
    __syncwarp();
    write(join_columns<kOwn>(shared.streams, out[0], softmax), warp() * kOwn);
  } else {
    write(out[0], slice * C::kSlice);
  }
}

static const bool kAdded = ThisUnit::each([]<class V>(V) {
  instantiate(chosen_forward<ChosenForward<V, kManyRows>>);
  if constexpr (V::kValueDim <= 256) instantiate(chosen_forward<ChosenForward<V, kFewRows>>);
});

}  // namespace fa::portable
