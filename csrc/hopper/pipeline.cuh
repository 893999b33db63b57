// Rings of shared-memory buffers between warps, and barriers between warpgroups.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "shared/warp.cuh"

namespace fa::hopper {

// CuTe's barrier instructions do not tell the compiler that they order memory.
FA_DEVICE void order_memory() { asm volatile("" ::: "memory"); }

// Makes this thread's writes to shared memory visible to TMA and wgmma.
FA_DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Two warpgroups meet at a named barrier; one that only arrives does not wait.
FA_DEVICE void meet(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
FA_DEVICE void arrive(int barrier) {
  asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory");
}

FA_DEVICE void meet_in_warpgroup(int barrier) {
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

// One lane arrives for its warp.
FA_DEVICE void arrive_once(uint64_t& barrier) {
  order_memory();
  if (lane() == 0) cute::arrive_barrier(barrier);
}

template <int Stages>
struct Gates {
  uint64_t full[Stages], empty[Stages];

  FA_DEVICE void initialise(int reader_warps, int writer_warps = 1) {
    FA_UNROLL for (int stage = 0; stage < Stages; ++stage) {
      cute::initialize_barrier(full[stage], writer_warps);
      cute::initialize_barrier(empty[stage], reader_warps);
    }
  }
};

// A warp's place in a ring. It counts two laps, as a barrier's phase alternates.
template <int Stages>
class Cursor {
 public:
  FA_DEVICE Cursor(Gates<Stages>& gates, unsigned passed)
      : gates_(gates), count_(passed % (2 * Stages)) {}

  FA_DEVICE int stage() const { return kPowerOfTwo ? count_ % Stages : count_ - lap() * Stages; }

 protected:
  static constexpr bool kPowerOfTwo = (Stages & (Stages - 1)) == 0;

  FA_DEVICE int lap() const { return kPowerOfTwo ? count_ / Stages % 2 : count_ >= Stages; }
  FA_DEVICE void advance() { count_ = kPowerOfTwo || count_ + 1 < 2 * Stages ? count_ + 1 : 0; }

  FA_DEVICE int wait_on(uint64_t (&barriers)[Stages], int phase) const {
    cute::wait_barrier(barriers[stage()], phase);
    order_memory();
    return stage();
  }

  Gates<Stages>& gates_;
  unsigned count_;
};

template <int Stages>
struct Reader : Cursor<Stages> {
  FA_DEVICE explicit Reader(Gates<Stages>& gates, int passed = 0) : Cursor<Stages>(gates, passed) {}

  // Waits until the current stage is full, and returns it.
  FA_DEVICE int wait() const { return this->wait_on(this->gates_.full, this->lap()); }

  FA_DEVICE void release() {
    arrive_once(this->gates_.empty[this->stage()]);
    this->advance();
  }
};

template <int Stages>
struct Writer : Cursor<Stages> {
  FA_DEVICE explicit Writer(Gates<Stages>& gates, int passed = 0) : Cursor<Stages>(gates, passed) {}

  // Waits until the current stage is empty, and returns it.
  FA_DEVICE int wait() const { return this->wait_on(this->gates_.empty, this->lap() ^ 1); }

  // Marks the stage full, after the warp has written it.
  FA_DEVICE void publish() {
    __syncwarp();
    arrive_once(this->gates_.full[this->stage()]);
    this->advance();
  }

  // The stage will be full when copies of so many bytes have reported to the returned barrier.
  FA_DEVICE uint64_t& expect(int bytes) {
    uint64_t& barrier = this->gates_.full[this->stage()];
    if (lane() == 0) cute::set_barrier_transaction_bytes(barrier, bytes);
    __syncwarp();
    this->advance();
    return barrier;
  }
};

}  // namespace fa::hopper
