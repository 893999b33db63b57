// The Hopper forward: for each block of keys, Q K^T, the softmax and P V, in an order that tiles.h
// chooses. Warpgroups take turns to start their products, so that one's softmax meets another's
// products.
#include "hopper/forward_loads.cuh"
#include "shared/instances.cuh"
#include "shared/output.cuh"

namespace fa::hopper {

template <class C>
class ForwardWarpgroup {
  using T = typename C::Element;
  using Scores = Accumulator<C::kKeys>;

 public:
  FA_DEVICE ForwardWarpgroup(const ForwardParams& params, typename C::Storage& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        q_(shared.q_gates[index]),
        k_(shared.k_gates),
        v_(C::kFp8 ? shared.transposed_gates : shared.v_gates),
        staged_(shared.out_gates[index]) {}

  FA_DEVICE void run() {
    if (!take_job()) return;
    if (index_ == C::kWarpgroups - 1) pass_turn();
    if constexpr (kSequential) {
      run_in_sequence();
    } else {
      run_in_pairs();
    }
  }

 private:
  static constexpr bool kOverlapped = C::kOrder == Order::kOverlapped;
  static constexpr bool kSequential = C::kOrder == Order::kSequential;
  static constexpr bool kKeysEarly = C::kOrder != Order::kPaired;

  FA_DEVICE void run_in_sequence() {
    for (bool more = true; more;) {
      out_.fill(0);
      whole_block<true>();
      while (blocks_left_ > 0) whole_block<false>();
      more = take_job();
      write(end_rows());
    }
  }

  // Each wait for a load falls into the time of the product before.
  template <bool NewJob>
  FA_DEVICE void whole_block() {
    Scores scores;
    start_scores<NewJob>(scores);
    pass_turn();
    if (NewJob) set_up_rows();
    v_.wait();
    finish<0>(scores);
    take_softmax<NewJob>(scores);
    weights_ = to_operand<T>(scores);
    start_values();
    finish_values();
  }

  // Pairs Q K^T of one block with P V of the block before, also from one job to the next, so that
  // short sequences never drain the tensor cores.
  FA_DEVICE void run_in_pairs() {
    out_.fill(0);
    Scores scores;
    start_scores<true>(scores);
    pass_turn();
    set_up_rows();
    finish<0>(scores);
    take_softmax<true>(scores);
    weights_ = to_operand<T>(scores);
    wait_for_next_keys();
    while (true) {
      while (blocks_left_ > 0) step();
      if (!take_job()) break;
      step_into_job();
    }
    start_values();
    const RowEnds ends = end_rows();
    finish<0>(out_);
    write(ends);
  }

  template <bool NewJob>
  FA_DEVICE void start_pair(Scores& scores) {
    start_scores<NewJob>(scores);
    start_values();
    pass_turn();
  }

  template <bool NewJob>
  FA_DEVICE void finish_pair(Scores& scores) {
    finish<1>(scores);
    take_softmax<NewJob>(scores);
    finish_values();
    weights_ = to_operand<T>(scores);
  }

  FA_DEVICE void step() {
    Scores scores;
    start_pair<false>(scores);
    finish_pair<false>(scores);
  }

  FA_DEVICE void step_into_job() {
    Scores scores;
    // Three warpgroups lack the registers to end the rows beside both products.
    if constexpr (kOverlapped) start_pair<true>(scores);
    const RowEnds ends = end_rows();
    if constexpr (!kOverlapped) start_pair<true>(scores);
    set_up_rows();
    finish_pair<true>(scores);
    write(ends);
    out_.fill(0);
  }

  FA_DEVICE auto place_of(int job) const { return Reader(shared_.queue.gates, job); }
  FA_DEVICE const Job& current_job() const { return shared_.queue.jobs[place_of(job_).stage()]; }
  FA_DEVICE const Job& finished_job() const {
    return shared_.queue.jobs[place_of(job_ - 1).stage()];
  }

  FA_DEVICE bool take_job() {
    job_ = uniform(job_ + 1);
    place_of(job_).wait();
    const Job& job = current_job();
    key_ = uniform(job.blocks.begin);
    blocks_left_ = uniform(job.blocks.count);
    return blocks_left_ > 0;
  }

  FA_DEVICE void set_up_rows() {
    const Job& job = current_job();
    const Band band(params_.problem, job.sequence);
    QueryRow own[2];
    QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
    mask_ = query_mask(band, own);
    softmax_ = {};
  }

  FA_DEVICE void pass_turn() const {
    if (C::kTurns) arrive(index_ + 1 == C::kWarpgroups ? 1 : index_ + 2);
  }

  // The softmax needs a positive scale, whatever the descales hold, so Q takes their sign.
  template <class AnyTile>
  FA_DEVICE void take_scale(AnyTile& q) {
    const float scale = __shfl_sync(kAllLanes, current_job().scale, 0);
    scale_ = fmaxf(fabsf(scale), FLT_MIN);
    if (!(scale < 0)) return;
    FA_ROLLED for (int i = 0; i < sizeof q / 4; i += 128) {
      reinterpret_cast<uint32_t*>(&q)[i + threadIdx.x % 128] ^= 0x80808080;
    }
    publish_to_async_units();
    meet_in_warpgroup(C::kWarpgroups + 1 + index_);
  }

  template <bool NewJob>
  FA_DEVICE void start_scores(Scores& scores) {
    auto& q = shared_.q[index_][NewJob ? q_.wait() : q_.stage()];
    if constexpr (NewJob && C::kFp8) take_scale(q);
    const auto keys = rows(shared_.k[NewJob || !kKeysEarly ? k_.wait() : k_.stage()]);
    if (C::kTurns) meet(index_ + 1);
    start_product<T, C::kHeadDim>(scores, rows(q), keys);
  }

  FA_DEVICE void start_values() {
    if (!kSequential && correction_due_) correction_.apply(out_);
    const int stage = kSequential ? v_.stage() : v_.wait();
    if constexpr (C::kFp8) {
      start_adding<T, C::kKeys>(out_, weights_, rows(shared_.v_transposed[stage]));
    } else {
      start_adding<T, C::kKeys>(out_, weights_, columns(shared_.v[stage]));
    }
  }

  FA_DEVICE void wait_for_next_keys() const {
    if (kKeysEarly && blocks_left_ > 0) k_.wait();
  }

  FA_DEVICE void finish_values() {
    // This wait also ends the basic block. Without it ptxas moves the wait for P V above the
    // softmax, which is all that sets the paired order apart from the overlapped one.
    wait_for_next_keys();
    finish<0>(out_);
    v_.release();
  }

  template <bool NewJob>
  FA_DEVICE void take_softmax(Scores& scores) {
    k_.release();
    if (--blocks_left_ == 0) q_.release();
    float scale = C::kFp8 ? scale_ : params_.problem.scale;
    if constexpr (C::kModified) {
      const Softcap cap(scale, params_.problem.modifiers.softcap);
      scores.each([&](float& x, int, int) { x = fast_tanh(x * cap.inner); });
      scale = cap.outer;
    } else {
      scale *= kLog2e;
    }
    mask_.apply(scores, key_);
    key_ += C::kKeys;
    constexpr int kHeadroom = C::kFp8 ? 6 : 0, kCeiling = C::kFp8 ? 8 : 4;  // e4m3 ends at 448
    correction_due_ = false;
    if constexpr (NewJob) {
      softmax_.update<kHeadroom>(scores, scale);
    } else {
      softmax_.update_lazily<kHeadroom, kCeiling>(scores, scale, [&](const RowFactors& factors) {
        if constexpr (kSequential) {
          factors.apply(out_);
        } else {  // P V is still running
          correction_due_ = true;
          correction_ = factors;
        }
      });
    }
    pin(scores);
  }

  FA_DEVICE Part part_of(const Job& job) const { return {job.split, params_.partials.splits}; }

  FA_DEVICE RowEnds end_rows() const {
    const Job& job = finished_job();
    QueryRow own[2];
    QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
    return {params_, job.sequence, part_of(job), own, softmax_, C::kFp8 ? job.gain : 1};
  }

  FA_DEVICE void write(const RowEnds& ends) {
    const Job& job = finished_job();
    QueryRow own[2];
    if constexpr (!C::kStagesOutput) {
      QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
      ends.write<typename C::Output>(params_, job.sequence.q, part_of(job), own, out_);
    } else if (params_.partials.splits > 1) {
      QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
      ends.write_part(params_, job.sequence.q, part_of(job), own, out_);
    } else {
      ends.normaliser.apply(out_);
      store_operand(shared_.out[index_][staged_.wait()], threadIdx.x / 32 % 4 * 16,
                    to_operand<T>(out_));
      staged_.publish();
    }
    __syncwarp();
    place_of(job_ - 1).release();
  }

  const ForwardParams& params_;
  typename C::Storage& shared_;
  const int index_;
  Reader<C::kQStages> q_;
  Reader<C::kStages> k_, v_;
  Writer<1> staged_;

  int job_ = -1;  // counts them; one number spares registers over two places in the queue
  int key_, blocks_left_;
  float scale_;  // of FP8
  RowMask mask_;
  Softmax softmax_;
  bool correction_due_;
  RowFactors correction_;  // for the output so far, if the rows' reference points have moved
  OperandOf<T, C::kKeys> weights_;
  Accumulator<C::kValueDim> out_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             1) void forward(const __grid_constant__ ForwardParams params,
                                             const __grid_constant__ TensorMaps maps) {
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise(C::kTakesTransposed && params.transposed_v.data);
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v);
  // With a counter, the kernel before this one only zeroes it, and the leading warp waits for that.
  if (!params.schedule.counter) wait_for_previous_kernel();
  let_next_kernel_start();
  specialise<C::kWarpgroups>([&](int own_warp) { load_forward<C>(params, maps, shared, own_warp); },
                             [&](int index) { ForwardWarpgroup<C>(params, shared, index).run(); });
}

template <class V>
struct ForwardKernels {
  static void add() {
    add_kernel<Forward<V>>(Role::kHopperForward, forward<Forward<V>>);
    if constexpr (has_tall_tile(V::kHeadDim) && !Forward<V>::kFp8 && !V::kModified) {
      add_kernel<Forward<V, true>>(Role::kHopperForward, forward<Forward<V, true>>);
    }
    if constexpr (Forward<V>::kTakesTransposed && !V::kModified) {
      add_kernel<TransposeValues<V>>(Role::kHopperTranspose, transpose_ahead<TransposeValues<V>>);
    }
  }
};

static const bool kAdded = add_variants<ForwardKernels>();

}  // namespace fa::hopper
