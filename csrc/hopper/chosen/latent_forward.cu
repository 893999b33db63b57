// The forward of many heads over one wide head, with chosen keys: latent attention, and head size
// 512 where k is v. The output of 64 heads fills the registers of two warpgroups, so each takes
// half of its columns. For each tile of keys:
//
//   consumer 0                                     consumer 1
//   1. issues S = qv V^T + Q K^T, as the halves
//      arrive
//   2. arrives at HandoffFull, for the tile before 1. receives the P of that tile
//   3. computes P, and puts it in the mailbox      2. O += P V, for the second half
//   4. O += P V, for the first half                3. releases the second half
//   5. releases the first half
//
// So the second half's product runs beside the next softmax. For a job's last tile the first
// consumer arrives in step 4, and then also sends its softmax.
#include "hopper/chosen/gather.cuh"
#include "hopper/frame/mailbox.cuh"
#include "shared/epilogue.cuh"
#include "shared/fp8_cache.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class V>
struct LatentForward : V {
  using T = typename V::Element;
  using Gathered = GatheredKeys<V, 2>;
  static constexpr bool kLatent = Gathered::kLatent;
  static constexpr int kQueries = 64, kKeys = kChosenKeys, kThreads = 3 * kWarpgroupThreads;

  struct Weights {
    OperandOf<T, kKeys> operand;
    RowFactors correction;  // for the output so far
  };
  struct Owned {
    TileOf<T, 64, V::kValueDim> wide;  // qv, or without it Q
    std::conditional_t<kLatent, TileOf<T, 64, 64>, NoTile> q;
  };
  struct Storage {
    Owned owned;
    Gathered gathered;
    Mailbox<sizeof(Weights)> mailbox;
    Pipeline<1> owned_pipeline;
    JobQueue queue;

    FA_DEVICE void initialise() {
      gathered.initialise();
      owned_pipeline.initialise(kWarpgroupWarps);
      queue.pipeline.initialise(2 * kWarpgroupWarps + kFollowerWarps);
    }
  };
};

template <class C, int Index>
class LatentConsumer {
  using T = typename C::Element;
  using Weights = typename C::Weights;
  using Scores = Accumulator<C::kKeys>;

  struct Descales {
    float k, v;
  };

 public:
  FA_DEVICE LatentConsumer(const ForwardParams& params, typename C::Storage& shared)
      : params_(params), shared_(shared), owned_(shared.owned_pipeline) {}

  FA_DEVICE void run() {
    if (Index == 1) shared_.mailbox.open();
    follow_jobs(shared_.queue, [&](const Job& job) {
      const auto descale = [&](const Descale& by) {
        return descale_of(by, params_.pass, job.sequence.index,
                          params_.pass.group.divide(job.head));
      };
      const Descales descales{descale(params_.k_descale), descale(params_.v_descale)};
      Accumulator<kHalfColumns> out = {};
      Softmax softmax;
      int left = uniform(job.tiles.count);
      if (Index == 0 && left > 0) owned_.wait();
      holds_weights_ = false;
      for (; left > 0; --left, ++step_) {
        Weights weights;
        if constexpr (Index == 0) {
          weights = weigh(softmax, descales, left);
        } else {
          shared_.mailbox.receive(weights);
        }
        add_values(out, weights, left);
      }
      Index == 0 ? shared_.mailbox.send(softmax) : shared_.mailbox.receive(softmax);
      QueryRow own[2];
      QueryTile{job, params_.pass, params_.fold}.own_rows<true>(own, 0);
      Epilogue(params_, job.sequence, job.part, own, softmax, descales.v)
          .write<T>(params_, job.sequence, job.part, own, out, Index * kHalfColumns);
    });
  }

 private:
  // The two products of an FP8 cache have a descale each, so they cannot share a sum.
  template <bool Fp8>
  FA_DEVICE void find_scores(Scores& scores, const Descales& descales, int left) {
    auto& gathered = shared_.gathered;
    // The zero keeps the descriptors from staying in registers.
    const int zero = opaque(left) >> 31, stage = gathered.wait(0, step_);
    Scores narrow;
    start_product<T, kHalfColumns>(scores, rows(shared_.owned.wide, zero),
                                   rows(gathered.v[stage][0]));
    if constexpr (C::kLatent) {
      auto q = rows(shared_.owned.q, zero);
      start_group<T, 64, !Fp8>(Fp8 ? narrow : scores, q, rows(gathered.k[stage]));
    }
    gathered.wait(1, step_);
    start_adding<T, kHalfColumns>(scores, rows(shared_.owned.wide, zero, kHalfPanels),
                                  rows(gathered.v[stage][1]));
    if (holds_weights_) HandoffFullBarriers::arrive(0);
    holds_weights_ = true;
    const PresentKeys present(gathered.keys[stage]);
    finish<0>(scores);
    if constexpr (Fp8 && C::kLatent) {
      fence_registers(narrow);
      scores.each([&](float& x, int r, int c) { x = x * descales.v + narrow(r, c) * descales.k; });
    } else if constexpr (Fp8) {
      RowFactors{descales.k, descales.k}.apply(scores);
    }
    present.hide_others(scores);
  }

  FA_DEVICE Weights weigh(Softmax& softmax, const Descales& descales, int left) {
    Scores scores;
    params_.fp8_cache ? find_scores<true>(scores, descales, left)
                      : find_scores<false>(scores, descales, left);
    if (left == 1) owned_.release();
    RowFactors correction{1, 1};
    softmax.update_lazily(scores, params_.pass.scale * kLog2e,
                          [&](const RowFactors& factors) { correction = factors; });
    return {to_operand<T>(scores), correction};
  }

  // The second consumer needs no wait for V, since the first has waited before it sent P.
  FA_DEVICE void add_values(Accumulator<kHalfColumns>& out, Weights& weights, int left) {
    const auto [first, second] = weights.correction.factor;
    if (__any_sync(kAllLanes, first != 1 || second != 1)) weights.correction.apply(out);
    if (Index == 0) {
      HandoffEmptyBarriers::sync(0);
      shared_.mailbox.put(weights);  // before the product, which then owns those registers
    }
    start_adding<T, C::kKeys>(out, weights.operand, columns(shared_.gathered.v[step_ % 2][Index]));
    if (Index == 0 && left == 1) HandoffFullBarriers::arrive(0);
    finish<0>(out);
    shared_.gathered.release(Index, step_);
  }

  const ForwardParams& params_;
  typename C::Storage& shared_;
  Consumer<1> owned_;
  bool holds_weights_;  // in the mailbox, unannounced
  unsigned step_ = 0;   // counts the tiles of all jobs
};

// The map of the output is that of the wide tile's tensor.
template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void latent_forward(
    const __grid_constant__ ChosenForwardParams params, const __grid_constant__ TensorMaps maps) {
  describe_kernel<C, Role::kChosenLatentForward>();
  const Pass& p = params.pass;
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.out);
  zero_idle_rows(shared.owned, params.fold);
  pdl_wait_and_launch();
  specialise<2, 56>(
      [&](int own_warp) {
        produce_gathered<typename C::Element, true>(
            params, shared, own_warp, Straight{},
            [&](int index) { return find_chosen_part(params, index); },
            [&](auto visit) {
              visit(shared.owned.wide, {maps.out, C::kLatent ? params.qv : p.q});
              if constexpr (C::kLatent) visit(shared.owned.q, {maps.q, p.q});
            });
      },
      [&](int index) {
        index == 0 ? LatentConsumer<C, 0>(params, shared).run()
                   : LatentConsumer<C, 1>(params, shared).run();
      });
}

static const bool kAdded =
    ThisUnit::each([]<class V>(V) { instantiate(latent_forward<LatentForward<V>>); });

}  // namespace fa::hopper
