// The Hopper forward. Each step starts Q K^T of one block and P V of the block before, and does the
// softmax while the second runs. Warpgroups take turns to start their products, so that one's
// softmax meets another's products. The steps run on across jobs: a job's first Q K^T goes with the
// last P V of the job before, so short sequences never drain the tensor cores.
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
        jobs_(shared.queue.gates),
        q_(shared.q_gates[index]),
        k_(shared.k_gates),
        v_(C::kFp8 ? shared.transposed_gates : shared.v_gates),
        staged_(shared.out_gates[index]) {}

  FA_DEVICE void run() {
    if (!take_job()) return;
    if (index_ == C::kWarpgroups - 1) pass_turn();
    out_.fill(0);
    Scores scores;
    start_scores<true>(scores);
    pass_turn();
    set_up_rows();
    finish<0>(scores);
    take_softmax<true>(scores);
    if (blocks_left_ > 0) k_.wait();
    weights_ = to_operand<T>(scores);

    while (true) {
      while (blocks_left_ > 0) step();
      const int finished = job_;
      if (!take_job()) {
        start_values();
        const RowEnds ends = end_rows(finished);
        finish<0>(out_);
        return write(finished, ends);
      }
      step_into_job(finished);
    }
  }

 private:
  FA_DEVICE void step() {
    Scores scores;
    start_scores<false>(scores);
    start_values();
    pass_turn();
    finish<1>(scores);
    take_softmax<false>(scores);
    finish_values();
    weights_ = to_operand<T>(scores);
  }

  FA_DEVICE void step_into_job(int finished) {
    Scores scores;
    start_scores<true>(scores);
    start_values();
    pass_turn();
    const RowEnds ends = end_rows(finished);
    set_up_rows();
    finish<1>(scores);
    take_softmax<true>(scores);
    finish_values();
    weights_ = to_operand<T>(scores);
    write(finished, ends);
    out_.fill(0);
  }

  FA_DEVICE bool take_job() {
    job_ = jobs_.take();
    const Job& job = shared_.queue.jobs[job_];
    key_ = uniform(job.blocks.begin);
    blocks_left_ = uniform(job.blocks.count);
    return blocks_left_ > 0;
  }

  FA_DEVICE float descale(const Descale& by, const Job& job) const {
    const Problem& p = params_.problem;
    if (!C::kFp8 || !by.data || is_filler(job.sequence.index, p.batch)) return 1;
    return by.data[job.sequence.index * by.batch_stride + p.group.divide(job.head) * by.head_stride];
  }

  FA_DEVICE void set_up_rows() {
    const Job& job = shared_.queue.jobs[job_];
    const Band band(params_.problem, job.sequence);
    QueryRow own[2];
    QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
    mask_ = query_mask(band, own);
    softmax_ = {};
    descale_ = descale(params_.q_descale, job) * descale(params_.k_descale, job);
  }

  FA_DEVICE void pass_turn() const {
    if (C::kTurns) arrive(index_ + 1 == C::kWarpgroups ? 1 : index_ + 2);
  }

  template <bool NewJob>
  FA_DEVICE void start_scores(Scores& scores) {
    auto& q = shared_.q[index_][NewJob ? q_.wait() : q_.stage()];
    if constexpr (NewJob && C::kQInRegisters) {
      load_operand(q_operand_, q, threadIdx.x / 32 % 4 * 16);
    }
    const auto keys = rows(shared_.k[NewJob || !C::kOverlap ? k_.wait() : k_.stage()]);
    if (C::kTurns) meet(index_ + 1);
    if constexpr (C::kQInRegisters) {
      start_product<T, C::kHeadDim>(scores, q_operand_, keys);
      if (NewJob) q_.release();
    } else {
      start_product<T, C::kHeadDim>(scores, rows(q), keys);
    }
  }

  FA_DEVICE void start_values() {
    correction_.apply(out_);
    if constexpr (C::kFp8) {
      start_adding<T, C::kKeys>(out_, weights_, rows(shared_.v_transposed[v_.wait()]));
    } else {
      start_adding<T, C::kKeys>(out_, weights_, columns(shared_.v[v_.wait()]));
    }
  }

  FA_DEVICE void finish_values() {
    // Waiting for K here, though it is needed only later, ends the basic block. Otherwise ptxas
    // moves the wait for P V above the softmax, and the two no longer overlap.
    if (C::kOverlap && blocks_left_ > 0) k_.wait();
    finish<0>(out_);
    v_.release();
  }

  template <bool NewJob>
  FA_DEVICE void take_softmax(Scores& scores) {
    const Problem& p = params_.problem;
    k_.release();
    if (--blocks_left_ == 0 && !C::kQInRegisters) q_.release();
    float scale = p.scale * (C::kFp8 ? descale_ : 1);
    if constexpr (C::kModified) {
      const Softcap cap(scale, p.modifiers.softcap);
      scores.each([&](float& x, int, int) { x = fast_tanh(x * cap.inner); });
      scale = cap.outer;
    } else if constexpr (C::kFp8) {
      // The softmax needs a positive scale, whatever the descales hold.
      if (__any_sync(kAllLanes, scale < 0)) scores.each([](float& x, int, int) { x = -x; });
      scale = fmaxf(fabsf(scale * kLog2e), FLT_MIN);
    } else {
      scale *= kLog2e;
    }
    mask_.apply(scores, key_);
    key_ += C::kKeys;
    constexpr int kHeadroom = C::kFp8 ? 6 : 0, kCeiling = C::kFp8 ? 8 : 4;  // e4m3 ends at 448
    if constexpr (NewJob) {
      softmax_.update<kHeadroom>(scores, scale);
      correction_.needed = false;
    } else {
      correction_ = softmax_.update_lazily<kHeadroom, kCeiling>(scores, scale);
    }
    pin(scores);
  }

  FA_DEVICE Part part_of(const Job& job) const { return {job.split, params_.partials.splits}; }

  FA_DEVICE RowEnds end_rows(int slot) const {
    const Job& job = shared_.queue.jobs[slot];
    QueryRow own[2];
    QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
    return {params_, job.sequence, part_of(job), own, softmax_, descale(params_.v_descale, job)};
  }

  FA_DEVICE void write(int slot, const RowEnds& ends) {
    const Job& job = shared_.queue.jobs[slot];
    QueryRow own[2];
    if constexpr (!C::kStagesOutput) {
      QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
      ends.write<typename C::Output>(params_, job.sequence.q, part_of(job), own, out_);
    } else if (params_.partials.splits > 1) {
      QueryTile{job, params_.schedule.pack}.own_rows(own, index_);
      ends.write_part(params_, job.sequence.q, part_of(job), own, out_);
    } else {
      ends.normaliser.apply(out_);
      store_operand(shared_.out[index_][staged_.wait()], threadIdx.x / 32 % 4 * 16, to_operand<T>(out_));
      staged_.publish();
    }
    __syncwarp();
    jobs_.release(slot);
  }

  const ForwardParams& params_;
  typename C::Storage& shared_;
  const int index_;
  Reader<JobQueue::kDepth> jobs_;
  Reader<C::kQStages> q_;
  Reader<C::kStages> k_, v_;
  Writer<1> staged_;

  int job_, key_, blocks_left_;
  float descale_;
  RowMask mask_;
  Softmax softmax_;
  Correction correction_;
  OperandOf<T, C::kHeadDim> q_operand_;
  OperandOf<T, C::kKeys> weights_;
  Accumulator<C::kValueDim> out_;
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void forward(const __grid_constant__ ForwardParams params,
                                                          const __grid_constant__ TensorMaps maps) {
  auto& shared = shared_storage<typename C::Storage>();
  if (threadIdx.x == 0) shared.initialise();
  if (threadIdx.x == 32) prefetch_maps(maps.q, maps.k, maps.v);
  // With a counter, the kernel before this one only zeroes it, and the leading warp waits for that.
  if (!params.schedule.counter) wait_for_previous_kernel();
  let_next_kernel_start();
  specialise<C::kWarpgroups, C::kFp8 && C::kHeadDim < 256 ? 40 : 24>([&](int own_warp) { load_forward<C>(params, maps, shared, own_warp); },
                             [&](int index) { ForwardWarpgroup<C>(params, shared, index).run(); });
}

template <class V>
struct ForwardKernels {
  static void add() { add_kernel<Forward<V>>(Role::kHopperForward, forward<Forward<V>>); }
};

static const bool kAdded = add_variants<ForwardKernels>();

}  // namespace fa::hopper
