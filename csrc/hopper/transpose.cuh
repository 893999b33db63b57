// wgmma reads 8-bit operands only along their rows, so FP8 V is transposed in shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "shared/tile.cuh"

namespace fa::hopper {

// A warp transposes one half of (keys, Dim) bytes. Within each 16, keys come out in the order in which a
// thread holds their weights (0 1 8 9, 2 3 10 11, ...), so the weights need no shuffle.
template <int Dim, class From, class To>
FA_DEVICE void transpose_bytes(From& from, To& to, int half) {
  // ldmatrix transposes pairs of bytes, so a thread gets two dims. Half of the threads store the
  // odd one first, which spreads the eight rows of each store over all banks.
  const unsigned first = lane() < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  const int own_dim = lane() % 8 * 2 + (lane() / 4 + lane() / 8) % 2;
  constexpr int kInFlight = Dim == 128 ? 4 : 2;  // as the loading warps' registers allow
  FA_ROLLED for (int key = 32 * half; key < From::kRows; key += 64) {
    FA_UNROLL for (int dim = 0; dim < Dim; dim += 16 * kInFlight) {
      uint32_t x[kInFlight][4];
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        load_transposed_matrices(x[i], from.at(key, dim + 16 * i, lane(), 0));
      }
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const auto& [a, b, c, d] = x[i];
        cute::SM90_U32x4_STSM_N::copy(__byte_perm(a, b, first), __byte_perm(a, b, second),
                                      __byte_perm(c, d, first), __byte_perm(c, d, second),
                                      to.at(dim + 16 * i, key, own_dim, lane() / 16 * 16));
      }
    }
  }
}

}  // namespace fa::hopper
