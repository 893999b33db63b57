// Matrices in shared memory, swizzled as TMA and wgmma expect and as ldmatrix reads without
// conflict.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/swizzle.hpp>

#include "shared/fragment.cuh"

namespace fa {

// Rows of RowBytes, cut into panels that are PanelBytes wide and stored one after another.
template <int Rows, int RowBytes, int PanelBytes = RowBytes % 128 ? 64 : 128>
struct alignas(8 * PanelBytes) Tile {
  static constexpr int kRows = Rows, kPanelBytes = PanelBytes;
  static constexpr int kPanels = ceil_div(RowBytes, PanelBytes);
  using Swizzle = cute::Swizzle<PanelBytes == 128 ? 3 : 2, 4, 3>;

  char panels[kPanels][Rows * PanelBytes];

  // The place (row + own_row, byte + own_byte). The first two are common to the warp and mostly
  // constant, so they become an immediate offset: `row` is a multiple of 8, and `byte` shares no
  // bit with `own_byte`.
  template <class Unit = cute::uint128_t>
  FA_DEVICE Unit& at(int row, int byte, int own_row, int own_byte) {
    const unsigned own = Swizzle::apply(unsigned(own_row * PanelBytes + own_byte));
    const unsigned panel = unsigned(byte) / PanelBytes, within = unsigned(byte) % PanelBytes;
    return *reinterpret_cast<Unit*>(panels[panel] + row * PanelBytes + (own ^ within));
  }

  // The lane's address for ldmatrix or stmatrix on 16 rows of 32 bytes, whose four quarters are
  // taken downwards first, or across first.
  FA_DEVICE cute::uint128_t& down(int row, int byte) {
    return at(row, byte, lane() % 16, lane() / 16 * 16);
  }
  FA_DEVICE cute::uint128_t& across(int row, int byte) {
    return at(row, byte, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16);
  }
};

FA_DEVICE cute::uint128_t& shared_unit(uint32_t address) {
  return *static_cast<cute::uint128_t*>(__cvta_shared_to_generic(address));
}

FA_DEVICE void load_matrices(uint32_t (&x)[4], const cute::uint128_t& from) {
  cute::SM75_U32x4_LDSM_N::copy(from, x[0], x[1], x[2], x[3]);
}

FA_DEVICE void load_transposed_matrices(uint32_t (&x)[4], const cute::uint128_t& from) {
  cute::SM75_U16x8_LDSM_T::copy(from, x[0], x[1], x[2], x[3]);
}

template <int Steps, class AnyTile>
FA_DEVICE void load_operand(Operand<Steps>& to, AnyTile& from, int row) {
  FA_UNROLL for (int k = 0; k < Steps; ++k) load_matrices(to.x[k], from.down(row, 32 * k));
}

}  // namespace fa
