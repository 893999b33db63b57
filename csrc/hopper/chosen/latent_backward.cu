// The backward of latent_forward.cu, in one kernel. A job keeps the Q and dO of one query's heads,
// and the registers of two warpgroups hold their dQ. The gradients of a tile of keys are summed
// over those heads, and added to their KeySums. For each tile:
//
//   consumer 0                                  consumer 1
//   1. S = qv V^T + Q K^T, and P from it        1. dP = dO V^T, minus delta
//   2. syncs on HandoffFull 0, and gets dP      2. syncs on HandoffEmpty 0, puts dP, and arrives
//   3. writes P and dS in its place                at HandoffFull 0
//   4. syncs on HandoffFull 1                   4. syncs on HandoffFull 1
//   5. dqv += dS V for the second half,         5. the same for the first, and dQ += dS K
//      and releases that
//   6. adds dS^T qv + P^T dO to dV for that     6. the same for the first half
//      half, and dS^T Q to dK
//   7. arrives at HandoffEmpty 0
//
// The additions are the limit. Only one tile of keys fits, but the next arrives during step 6.
#include "hopper/backward/score_gradient.cuh"
#include "hopper/chosen/gather.cuh"
#include "hopper/frame/mailbox.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class V>
struct LatentBackward : V {
  using T = typename V::Element;
  using Gathered = GatheredKeys<V, 1>;
  using Scores = Accumulator<kChosenKeys>;
  static constexpr bool kLatent = Gathered::kLatent;
  static constexpr int kQueries = 64, kKeys = kChosenKeys, kThreads = 3 * kWarpgroupThreads;

  struct Owned {
    TileOf<T, 64, V::kValueDim> wide, dout;  // the first is qv, or without it Q
    std::conditional_t<kLatent, TileOf<T, 64, 64>, NoTile> q;
  };
  struct Weights {
    TileOf<T, 64, kKeys> p, ds;
  };
  struct Storage {
    Owned owned;
    Gathered gathered;
    union {
      Mailbox<sizeof(Scores)> mailbox;
      Weights weights;
    };
    Pipeline<1> owned_pipeline;
    JobQueue queue;
    unsigned pace;

    FA_DEVICE void initialise() {
      gathered.initialise();
      owned_pipeline.initialise(2 * kWarpgroupWarps);
      queue.pipeline.initialise(2 * kWarpgroupWarps + kFollowerWarps);
    }
  };
};

// The producer's way through rising rows of indices. A job starts where the others are, and wraps
// around. So all jobs in flight add to the same stretch of the sums, which stays in L2.
struct Convoy {
  const LatentBackwardParams& params;
  unsigned& pace;  // what a tile adds to the place. The producer has no register for it.

  FA_DEVICE Job start(Job job) const {
    if (const volatile unsigned* place = params.place) {
      job.tiles.begin = uniform(int(__umulhi(*place, job.tiles.count))) * kChosenKeys;
      if (lane() == 0) pace = __fdividef(0x1p32f, gridDim.x * max(job.tiles.count, 1));
    }
    return job;
  }

  FA_DEVICE int after(const Job& job, int slot) const {
    const int next = slot + kChosenKeys, slots = job.tiles.count * kChosenKeys;
    return params.place && next >= slots ? next - slots : next;
  }

  FA_DEVICE void count_tile() const {
    if (params.place && threadIdx.x == 0) atomicAdd(params.place, pace);
  }
};

FA_DEVICE void add_vector(float* to, const uint32_t (&x)[4]) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0  // it has no vector atomics
  FA_UNROLL for (int i = 0; i < 4; ++i) atomicAdd(to + i, __uint_as_float(x[i]));
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "f"(__uint_as_float(x[0])), "f"(__uint_as_float(x[1])), "f"(__uint_as_float(x[2])),
               "f"(__uint_as_float(x[3])));
#endif
}

// The sums of the two keys that are a thread's rows in a transposed product.
class ScatteredRows {
 public:
  FA_DEVICE ScatteredRows(const int (&keys)[kChosenKeys])
      : keys_{keys[warpgroup_row(0)], keys[warpgroup_row(1)]} {}

  // Adds the first `width` columns at `column`. Lanes trade values, so that each adds 16 bytes, and
  // eight of them a whole line of L2.
  FA_DEVICE void add(const LatentBackwardParams& params, const Job& job, int column, int width,
                     const Accumulator<64>& from) const {
    const int own = lane() % 2 * 8 + lane() / 2 % 2 * 4 + (lane() & 4) * 4;
    const int head = params.pass.group.divide(job.head);
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      uint32_t keys[2] = {uint32_t(keys_[r]), uint32_t(keys_[r])};
      exchange(keys[0], keys[1], 4);
      FA_UNROLL for (int c = 0; c < 16; c += 8) {
        uint32_t x[2][4];
        FA_UNROLL for (int j = 0; j < 2; ++j) {
          FA_UNROLL for (int i = 0; i < 4; ++i) x[j][i] = __float_as_uint(from(r, c + 4 * j + i));
          exchange(x[j][0], x[j][2], 1);
          exchange(x[j][1], x[j][3], 1);
        }
        FA_UNROLL for (int i = 0; i < 4; ++i) exchange(x[0][i], x[1][i], 4);
        FA_UNROLL for (int j = 0; j < 2; ++j) {
          const int key = keys[j];
          float* row = reinterpret_cast<float*>(job.sequence.k.row(params.sums.rows, key, head));
          if (key != kNoKey && 4 * c < width - own) add_vector(row + column + own + 4 * c, x[j]);
        }
      }
    }
  }

 private:
  const int keys_[2];
};

template <class C, int Index>
class LatentGradients {
  using T = typename C::Element;
  using Scores = typename C::Scores;
  static constexpr int kHalf = 1 - Index;
  static constexpr bool kHasDq = C::kLatent && Index == 1, kHasDk = C::kLatent && Index == 0;

 public:
  FA_DEVICE LatentGradients(const LatentBackwardParams& params, typename C::Storage& shared)
      : params_(params),
        shared_(shared),
        gathered_(shared.gathered),
        owned_(shared.owned_pipeline) {}

  FA_DEVICE void run() {
    const Pass& p = params_.pass;
    if (Index == 0) HandoffEmptyBarriers::arrive(0);
    follow_jobs(shared_.queue, [&](const Job& job) {
      QueryRow own[2];
      QueryTile{job, p, params_.fold}.own_rows<true>(own, 0);
      const RowStats stats(params_, job.sequence, own);
      wide_.fill(0);
      if constexpr (kHasDq) dq_.fill(0);
      left_ = uniform(job.tiles.count);
      if (left_ > 0) owned_.wait();
      for (; left_ > 0; --left_, ++step_) step(job, stats);

      QueryTile{job, p, params_.fold}.own_rows<true>(own, 0);
      if constexpr (kHasDq) write_dq<T>(params_, job.sequence.q, own, dq_);
      FA_UNROLL for (int r = 0; r < 2; ++r) {
        const auto [position, head] = own[r];
        char* row = job.sequence.q.row(C::kLatent ? params_.dqv : params_.dq, position, head);
        const int width = position < job.sequence.q.length ? p.value_dim : 0;
        store_row<T>(row + kHalf * kHalfColumns * sizeof(T), width - kHalf * kHalfColumns, wide_, r,
                     p.scale);
      }
    });
  }

 private:
  // Zero, which keeps the descriptors from staying in registers.
  FA_DEVICE int zero() const { return opaque(left_) >> 31; }

  FA_DEVICE void step(const Job& job, const RowStats& stats) {
    gathered_.wait(0, step_);
    gathered_.wait(1, step_);
    const ScatteredRows keys(gathered_.keys[0]);
    Index == 0 ? share_weights(stats) : send_weight_gradients(stats);
    HandoffFullBarriers::sync(1);

    const auto ds = rows(shared_.weights.ds, zero());
    start_adding<T, C::kKeys>(wide_, ds, columns(gathered_.v[0][kHalf]));
    if constexpr (kHasDq) {
      start_adding<T, C::kKeys>(dq_, ds, columns(gathered_.k[0]));
      finish<0>(dq_);
    }
    finish<0>(wide_);
    gathered_.release(kHalf, step_);

    scatter(job, keys);
    if (left_ == 1) owned_.release();
    if (Index == 0) HandoffEmptyBarriers::arrive(0);
  }

  template <class AnyTile>
  FA_DEVICE void start_wide_product(Scores& result, const AnyTile& owned) const {
    start_product<T, kHalfColumns>(result, rows(owned, zero()), rows(gathered_.v[0][0], zero()));
    start_adding<T, kHalfColumns>(result, rows(owned, zero(), kHalfPanels),
                                  rows(gathered_.v[0][1], zero()));
  }

  FA_DEVICE void share_weights(const RowStats& stats) {
    const PresentKeys present(gathered_.keys[0]);
    Scores scores, grads;
    start_wide_product(scores, shared_.owned.wide);
    if constexpr (C::kLatent) {
      start_adding<T, 64>(scores, rows(shared_.owned.q, zero()), rows(gathered_.k[0], zero()));
    }
    finish<0>(scores);
    present.hide_others(scores);
    to_weights(params_.pass, scores, {{{0, C::kKeys}, {0, C::kKeys}}}, 0, stats);
    HandoffFullBarriers::sync(0);
    shared_.mailbox.get(grads);
    grads.each([&](float& x, int r, int c) { x *= scores(r, c); });
    const auto p = to_operand<T>(scores), ds = to_operand<T>(grads);
    WarpgroupBarriers::sync(0);  // until then another warp may read the mailbox
    const int row = thread_index() / 32 % 4 * 16;
    store_operand(shared_.weights.p, row, p);
    store_operand(shared_.weights.ds, row, ds);
  }

  FA_DEVICE void send_weight_gradients(const RowStats& stats) {
    Scores grads;
    start_wide_product(grads, shared_.owned.dout);
    finish<0>(grads);
    grads.each([&](float& x, int r, int) { x -= stats.delta[r]; });
    HandoffEmptyBarriers::sync(0);
    shared_.mailbox.put(grads);
    HandoffFullBarriers::arrive(0);
  }

  // dS^T times a panel, with the scale. Scaling dS before it is rounded could underflow in fp16.
  template <class AnyTile>
  FA_DEVICE Accumulator<64> through_scores(const AnyTile& queries, int panel) const {
    Accumulator<64> sum;
    start_product<T, 64>(sum, columns(shared_.weights.ds, zero()), columns(queries, panel));
    finish<0>(sum);
    RowFactors{params_.pass.scale, params_.pass.scale}.apply(sum);
    return sum;
  }

  // Where k is v, its two gradients still go to two tensors.
  FA_DEVICE void scatter(const Job& job, const ScatteredRows& keys) const {
    const Pass& p = params_.pass;
    FA_ROLLED for (int panel = kHalf * kHalfPanels; panel < (kHalf + 1) * kHalfPanels; ++panel) {
      const int column = 64 * panel, width = p.value_dim - column;
      Accumulator<64> sum = through_scores(shared_.owned.wide, panel);
      if constexpr (!C::kLatent) keys.add(params_, job, column, width, sum);
      auto weights = columns(shared_.weights.p, zero());
      start_group<T, 64, C::kLatent>(sum, weights, columns(shared_.owned.dout, panel));
      finish<0>(sum);
      keys.add(params_, job, p.head_dim + column, width, sum);
    }
    if constexpr (kHasDk) {
      keys.add(params_, job, 0, p.head_dim, through_scores(shared_.owned.q, zero()));
    }
  }

  const LatentBackwardParams& params_;
  typename C::Storage& shared_;
  typename C::Gathered& gathered_;
  Consumer<1> owned_;
  unsigned step_ = 0;  // counts the tiles of all jobs
  int left_;           // of this job
  Accumulator<kHalfColumns> wide_;
  Accumulator<64> dq_;
};

// The map of K is that of the wide tile's tensor.
template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void latent_backward(
    const __grid_constant__ LatentBackwardParams params, const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kChosenLatentBackward>();
  const Pass& p = params.pass;
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.out);
  zero_idle_rows(shared.owned, params.fold);
  pdl_wait_and_launch();
  specialise<2, 56>(
      [&](int own_warp) {
        produce_gathered<typename C::Element, kNoCache>(
            params, shared, own_warp, Convoy{params, shared.pace},
            [&](int index) {
              return find_chosen_job<kNoCache>(p, params.schedule, params.fold, index);
            },
            [&](auto visit) {
              visit(shared.owned.wide, {maps.k, C::kLatent ? params.qv : p.q});
              visit(shared.owned.dout, {maps.out, params.dout});
              if constexpr (C::kLatent) visit(shared.owned.q, {maps.q, p.q});
            });
      },
      [&](int index) {
        index == 0 ? LatentGradients<C, 0>(params, shared).run()
                   : LatentGradients<C, 1>(params, shared).run();
      });
}

static const bool kAdded =
    ThisUnit::each([]<class V>(V) { instantiate(latent_backward<LatentBackward<V>>); });

}  // namespace fa::hopper
