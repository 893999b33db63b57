// Turing has no cp.async, so a tile travels through registers: a kernel starts its loads before a
// product, and stores them to shared memory after it.
#pragma once

#include "portable/load.cuh"

namespace fa::turing {

using portable::FoldedQueries;
using portable::KeyLoader;
using portable::load_rows;

// One thread's share of a tile on its way. The loaders of portable/load.cuh take it for a tile.
template <int Threads, class AnyTile>
struct InFlight {
  static constexpr int kAcross = AnyTile::kPanelBytes / 16, kDown = Threads / kAcross;
  static_assert(AnyTile::kRows % kDown == 0, "Every thread copies as many rows.");

  uint4 vectors[AnyTile::kRows / kDown][AnyTile::kPanels];

  FA_DEVICE void store(AnyTile& tile) const {
    const int own_row = threadIdx.x / kAcross, own_byte = threadIdx.x % kAcross * 16;
    FA_UNROLL for (int row = 0; row < AnyTile::kRows; row += kDown) {
      FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
        tile.template at<uint4>(row / 8 * 8, panel * AnyTile::kPanelBytes, row % 8 + own_row,
                                own_byte) = vectors[row / kDown][panel];
      }
    }
  }
};

// Zeros, unless the source exists. The asm is volatile so that the load stays ahead of the product.
FA_DEVICE uint4 load_vector(const char* source, bool exists) {
  uint4 x{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(source), "r"(int(exists)));
  return x;
}

// The overload of portable::load_tile that those loaders find for it.
template <int Threads, class AnyTile, class SourceOf>
FA_DEVICE void load_tile(InFlight<Threads, AnyTile>& to, int width, SourceOf source_of) {
  using Share = InFlight<Threads, AnyTile>;
  const unsigned thread = unsigned(opaque(threadIdx.x)) % Threads;
  const int own_row = thread / Share::kAcross, own_byte = thread % Share::kAcross * 16;
  FA_UNROLL for (int row = 0; row < AnyTile::kRows; row += Share::kDown) {
    const portable::SourceRow source = source_of(own_row, row);
    FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
      const int byte = panel * AnyTile::kPanelBytes + own_byte;
      to.vectors[row / Share::kDown][panel] =
          load_vector(source.data + byte, source.exists && byte < 2 * width);
    }
  }
}

// Copies a tile of query rows at once.
template <int Threads, class AnyTile>
FA_DEVICE void copy_queries(AnyTile& tile, const FoldedQueries& queries, const Tensor& from,
                            const Span& span, int width) {
  InFlight<Threads, AnyTile> rows;
  queries.load<Threads>(rows, from, span, width);
  rows.store(tile);
}

}  // namespace fa::turing
