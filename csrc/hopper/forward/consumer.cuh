// The Hopper forward's arithmetic. For each tile of keys, a consumer warpgroup
//   1. waits for K, and issues S = Q K^T;
//   2. waits for S, releases K, and computes the weights P with an online softmax;
//   3. waits for V, and issues O += P V;
//   4. waits for O, and releases V.
// In the paired order of tiles.h, step 3 of one tile is issued with step 1 of the next.
//
// Consumers play ping-pong: each syncs on its own named barrier before step 1, and arrives at the
// next one's after it. So one's softmax runs while the tensor cores work for another:
//
//   tensor cores   | S0 O0 | S1 O1 | S0 O0 | S1 O1 |
//   consumer 0     | issue |softmax| issue |softmax|
//   consumer 1     |softmax| issue |softmax| issue |
#pragma once

#include "hopper/forward/producer.cuh"
#include "hopper/forward/widening.cuh"
#include "hopper/masked/masks.cuh"
#include "shared/epilogue.cuh"
#include "shared/instances.cuh"

namespace fa::hopper {

template <class C>
class ForwardConsumer {
  using T = typename C::Multiplied;
  using Scores = Accumulator<C::kKeys>;

 public:
  FA_DEVICE ForwardConsumer(const ForwardParams& params, typename C::Storage& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        q_(shared.q_pipeline[index]),
        k_(shared.k_pipeline),
        v_(C::kFp8 ? shared.transposed_pipeline : shared.v_pipeline),
        staged_(shared.out_pipeline[index]),
        masks_(params.masks, shared, index) {}

  FA_DEVICE void run() {
    if (!take_job()) return;
    if (index_ == C::kWarpgroups - 1) let_next_warpgroup_issue();
    if constexpr (kSequential) {
      run_in_sequence();
    } else {
      run_in_pairs();
    }
  }

 private:
  static constexpr bool kSequential = C::kOrder == Order::kSequential;

  FA_DEVICE void run_in_sequence() {
    for (bool more = true; more;) {
      if (C::kFp8) out_.fill(0);
      if (uniform(tile_of(current_job()).first_of(index_) < current_job().sequence.q.length)) {
        whole_tile<true>();
        while (tiles_left_ > 0) whole_tile<false>();
      } else {
        skip_job();
      }
      more = take_job();
      write(start_epilogue());
    }
  }

  // Each wait for a load overlaps the product before it.
  template <bool NewJob>
  FA_DEVICE void whole_tile() {
    Scores scores;
    start_scores<NewJob>(scores);
    let_next_warpgroup_issue();
    if (NewJob) set_up_rows(), expect_masks();
    if (!C::kFp8) v_.wait();
    finish<0>(scores);
    take_softmax<NewJob>(scores);
    weights_ = to_operand<T>(scores);
    if constexpr (C::kFp8) {
      add_fp8_values();
    } else {
      start_values<NewJob>();
      finish_values();
    }
  }

  // A warpgroup with no rows only keeps its place in each pipeline.
  FA_DEVICE void skip_job() {
    const auto pass = [](auto& pipeline) {
      pipeline.wait();
      __syncwarp();
      pipeline.release();
    };
    out_.fill(0);
    pass(q_);
    FA_ROLLED for (; tiles_left_ > 0; --tiles_left_) {
      pass(k_);
      if (C::kPingPong) PingPongBarriers::sync(index_);
      let_next_warpgroup_issue();
      pass(v_);
    }
  }

  // FP8 tensor cores accumulate with about 14 bits, in which a long row's terms would vanish. So
  // each tile's product starts from zero, and is added to the output in true fp32.
  FA_DEVICE void add_fp8_values() {
    constexpr int kSlices = C::kValueDim / 64, kInFlight = kSlices > 1 ? 2 : 1;
    Accumulator<64> slices[kInFlight];
    fence_registers(weights_);
    // Each wait ends a basic block. Only then does ptxas reuse the registers of the scores.
    const auto start = [&](int i) {
      const int stage = i == 1 ? v_.stage() : v_.wait();
      start_product<T, C::kKeys>(slices[i % 2], weights_,
                                 rows(shared_.v_transposed[stage], 64 * i));
    };
    FA_UNROLL for (int i = 0; i < kInFlight; ++i) start(i);
    FA_UNROLL for (int i = 0; i < kSlices; ++i) {
      if (i + 1 == kSlices) wait_for_next_keys();
      i + 1 < kSlices ? finish<1>(slices[i % 2]) : finish<0>(slices[i % 2]);
      if (i + 1 == kSlices) v_.release();
      FA_UNROLL for (int j = 0; j < 32; ++j) {
        float& sum = out_.x[32 * i + j];
        sum = fmaf(sum, correction_.factor[j / 2 % 2], slices[i % 2].x[j]);
        cute::warpgroup_fence_operand(sum);
      }
      if (i + kInFlight < kSlices) start(i + kInFlight);
    }
  }

  // Pairs Q K^T of one tile with P V of the tile before, also from one job to the next, so that
  // short sequences never drain the tensor cores.
  FA_DEVICE void run_in_pairs() {
    out_.fill(0);
    Scores scores;
    start_scores<true>(scores);
    let_next_warpgroup_issue();
    set_up_rows();
    expect_masks();
    finish<0>(scores);
    take_softmax<true>(scores);
    weights_ = to_operand<T>(scores);
    while (true) {
      while (tiles_left_ > 0) step();
      if (!take_job()) break;
      step_into_job();
    }
    start_values();
    const Epilogue epilogue = start_epilogue();
    finish<0>(out_);
    write(epilogue);
  }

  template <bool NewJob>
  FA_DEVICE void start_pair(Scores& scores) {
    start_scores<NewJob>(scores);
    start_values();
    let_next_warpgroup_issue();
  }

  template <bool NewJob>
  FA_DEVICE void finish_pair(Scores& scores) {
    if (NewJob) expect_masks();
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
    // The next job's mask is made beside both products, except in the one tile where nvcc 12 would
    // spill for it.
    constexpr bool kRowsFirst = __CUDACC_VER_MAJOR__ < 13 && C::kTall && C::kHeadDim <= 64;
    const Epilogue epilogue = start_epilogue();
    if constexpr (kRowsFirst) set_up_rows();
    start_pair<true>(scores);
    if constexpr (!kRowsFirst) set_up_rows();
    finish_pair<true>(scores);
    write(epilogue);
    out_.fill(0);
  }

  FA_DEVICE auto place_of(int job) const { return Consumer(shared_.queue.pipeline, job); }
  FA_DEVICE const Job& current_job() const { return shared_.queue.jobs[place_of(job_).stage()]; }
  FA_DEVICE const Job& finished_job() const {
    return shared_.queue.jobs[place_of(job_ - 1).stage()];
  }

  FA_DEVICE QueryTile tile_of(const Job& job) const { return {job, params_.pass, params_.fold}; }

  FA_DEVICE bool take_job() {
    job_ = uniform(job_ + 1);
    place_of(job_).wait();
    const Job& job = current_job();
    key_ = uniform(job.tiles.begin);
    tiles_left_ = uniform(job.tiles.count);
    return tiles_left_ > 0;
  }

  FA_DEVICE void set_up_rows() {
    const Job& job = current_job();
    const Band band(params_.pass, job.sequence);
    QueryRow own[2];
    tile_of(job).own_rows(own, index_);
    mask_ = query_mask(band, own);
    if constexpr (kHas<C, kBlockMask>) masks_.set_rows({own[0].position, own[1].position});
    if constexpr (kHas<C, kAlibi | kDropout>) {
      modifier_ = {params_.pass, job.sequence, own, __fdividef(1, params_.pass.scale)};
    }
    softmax_ = {};
  }

  FA_DEVICE void let_next_warpgroup_issue() const {
    if (C::kPingPong) PingPongBarriers::arrive(index_ + 1 == C::kWarpgroups ? 0 : index_ + 1);
  }

  // The softmax needs a positive scale, whatever the descales hold, so Q takes their sign.
  template <class AnyTile>
  FA_DEVICE void take_scale(AnyTile& q) {
    const float scale = __shfl_sync(kAllLanes, current_job().scale, 0);
    scale_ =
        __shfl_sync(kAllLanes, fmaxf(fabsf(scale), FLT_MIN) * (kHas<C, kSoftcap> ? 1 : kLog2e), 0);
    if (!(scale < 0)) return;
    FA_ROLLED for (int i = 0; i < sizeof q / 4; i += 128) {
      reinterpret_cast<uint32_t*>(&q)[i + threadIdx.x % 128] ^= 0x80808080;
    }
    fence_async_proxy();
    WarpgroupBarriers::sync(index_);
  }

  // The same over an FP8 cache, where the rows' own factors take the sign. Those wait in shared
  // memory, and are seldom other than 1. Then scale_ is negated, which spares a register.
  template <class AnyTile>
  FA_DEVICE void widen_queries(AnyTile& q) {
    const float scale = __shfl_sync(kAllLanes, current_job().scale, 0);
    RowFactors rows = rewrite_in_fp16<typename C::Element>(q, index_);
    FA_UNROLL for (float& x : rows.factor) x *= scale > 0 ? 1 : scale < 0 ? -1 : scale;
    __syncwarp();
    if (lane() % 4 == 0) row_factors() = rows;
    const bool unusual = __any_sync(kAllLanes, rows.factor[0] != 1 || rows.factor[1] != 1);
    scale_ = __shfl_sync(kAllLanes, fmaxf(fabsf(scale), FLT_MIN) * (unusual ? -1 : 1), 0);
    __syncwarp();
  }

  FA_DEVICE RowFactors& row_factors() const {
    return shared_.row_factors[thread_index() / 4 - kWarpgroupThreads / 4];
  }

  // Returns the factor that is left for base-2 scores.
  FA_DEVICE float scale_widened(Scores& scores) const {
    if (scale_ < 0) RowFactors{row_factors()}.apply(scores);
    if (!(params_.pass.modifiers.softcap > 0)) return fabsf(scale_) * kLog2e;
    const Softcap cap(fabsf(scale_), params_.pass.modifiers.softcap);
    cap.apply(scores);
    return cap.outer;
  }

  template <bool NewJob>
  FA_DEVICE void start_scores(Scores& scores) {
    auto& q = shared_.q[index_][NewJob ? q_.wait() : q_.stage()];
    if constexpr (NewJob && C::kFp8) take_scale(q);
    if constexpr (NewJob && kHas<C, kFp8Cache>) widen_queries(q);
    const auto keys = rows(shared_.k[NewJob || !kSequential ? k_.wait() : k_.stage()]);
    if (!NewJob) expect_masks();  // issuing the products takes nearly as long as they run
    if (C::kPingPong) PingPongBarriers::sync(index_);
    start_product<T, C::kHeadDim>(scores, rows(q), keys);
  }

  template <bool Overwrites = false>
  FA_DEVICE void start_values() {
    if (!kSequential && correction_due_) correction_.apply(out_);
    const int stage = kSequential ? v_.stage() : v_.wait();
    start_group<T, C::kKeys, !Overwrites>(out_, weights_, columns(shared_.v[stage]));
  }

  FA_DEVICE void wait_for_next_keys() const {
    if (kSequential && tiles_left_ > 0) k_.wait();
  }

  FA_DEVICE void finish_values() {
    // In the paired order, ptxas is free to move the wait for P V above the softmax. That is faster
    // than overlapping the two, since the other consumers keep the tensor cores busy.
    wait_for_next_keys();
    finish<0>(out_);
    v_.release();
  }

  FA_DEVICE void expect_masks() {
    if constexpr (kHas<C, kBlockMask>) {
      const Step step = shared_.steps[k_.stage()];
      key_ = step.first;
      masks_.expect(step);
    }
  }

  template <bool NewJob>
  FA_DEVICE void take_softmax(Scores& scores) {
    k_.release();
    if (--tiles_left_ == 0) q_.release();
    float scale = C::kFp8 ? scale_ : params_.pass.scale;
    if constexpr (kHas<C, kBlockMask>) {
      if (const float softcap = params_.pass.modifiers.softcap; kHas<C, kSoftcap> && softcap > 0) {
        Softcap(scale, softcap).apply(scores);
        scale = softcap;
      }
      scale = masks_.apply(scores, scale);
      // Else a row that a bias makes huge would change how the rows beside it round.
      if (params_.key_alignment == kWholeTiles) Softmax::spend_scale(scores, scale);
    } else if constexpr (kHas<C, kSoftcap>) {
      const Softcap cap(scale, params_.pass.modifiers.softcap);
      cap.apply(scores);
      scale = cap.outer;
    } else if constexpr (kHas<C, kFp8Cache>) {
      scale = scale_widened(scores);
    } else if constexpr (!C::kFp8) {
      scale *= kLog2e;
    }
    if constexpr (kHas<C, kAlibi>) modifier_.add_alibi(params_.pass, scores, key_);
    mask_.apply(scores, key_);
    const auto moved = [&](const RowFactors& factors) {
      if constexpr (kSequential) {
        factors.apply(out_);
      } else {  // P V is still running
        correction_due_ = true;
        correction_ = factors;
      }
    };
    correction_due_ = false;
    if constexpr (C::kFp8) {
      correction_ = softmax_.update_by_tile(scores, scale);
    } else if constexpr (NewJob) {
      softmax_.start<C::kScalesFirst>(scores, scale);
    } else if constexpr (kHas<C, kAlibi>) {
      moved(softmax_.update(scores, scale));  // under ALiBi the maxima rise in every tile
    } else {
      softmax_.update_lazily(scores, scale, moved);
    }
    if constexpr (kHas<C, kAlibi | kDropout>) modifier_.drop(params_.pass, scores, key_);
    key_ += C::kKeys;
    fence_registers(scores);
  }

  FA_DEVICE Epilogue start_epilogue() const {
    const Job& job = finished_job();
    QueryRow own[2];
    tile_of(job).template own_rows<true>(own, index_);
    const float gain = C::kFp8 || kHas<C, kFp8Cache> ? job.gain
                       : kHas<C, kAlibi | kDropout>  ? params_.pass.modifiers.dropout_gain
                                                     : 1;
    return {params_, job.sequence, job.part, own, softmax_, gain};
  }

  FA_DEVICE void write(const Epilogue& epilogue) {
    const Job& job = finished_job();
    QueryRow own[2];
    if constexpr (!C::kStagesOutput) {
      tile_of(job).template own_rows<true>(own, index_);
      epilogue.write<typename C::Output>(params_, job.sequence, job.part, own, out_);
    } else if (uniform(job.part.count) > 1) {
      tile_of(job).template own_rows<true>(own, index_);
      epilogue.write_part(params_, job.sequence, job.part, own, out_);
    } else {
      epilogue.normaliser.apply(out_);
      store_operand(shared_.out[index_][staged_.wait()], threadIdx.x / 32 % 4 * 16,
                    to_operand<T>(out_));
      staged_.commit();
    }
    __syncwarp();
    place_of(job_ - 1).release();
  }

  const ForwardParams& params_;
  typename C::Storage& shared_;
  const int index_;
  Consumer<C::kQStages> q_;
  Consumer<C::kStages> k_, v_;
  Producer<1> staged_;
  std::conditional_t<kHas<C, kBias | kBlockMask>, MaskReader<C>, Absent> masks_;

  int job_ = -1;  // counts them; one number spares registers over two places in the queue
  int key_, tiles_left_;
  float scale_;  // of FP8; in base 2, unless a softcap follows
  RowMask mask_;
  Softmax softmax_;
  bool correction_due_;
  RowFactors correction_;  // for the output so far, if the rows' reference points have moved
  ScoreModifier modifier_;
  OperandOf<T, C::kKeys> weights_;
  Accumulator<C::kValueDim> out_;
};

}  // namespace fa::hopper
