// A warp fills a tile with rows from anywhere, under a policy for L2. From sm_80 on.
#pragma once

#include "portable/load.cuh"

namespace fa::portable {

// Lane `holder` + i has the address of row i. Units of 16 bytes that fail `exists(row, byte)`
// arrive as zeros. `WholeLines` fetches all 128 bytes of each line, which is wasted where a row
// ends in one.
template <bool WholeLines, class AnyTile>
FA_DEVICE void stream_rows(AnyTile& tile, uint64_t address, int holder, uint64_t policy,
                           auto exists) {
  constexpr int kPanelBytes = AnyTile::kPanelBytes, kAcross = kPanelBytes / 16;
  const unsigned own = opaque(threadIdx.x) % 32u;
  const int own_row = own / kAcross, own_byte = own % kAcross * 16;
  const uint32_t start = opaque(cute::cast_smem_ptr_to_uint(&tile));
  FA_UNROLL for (int row = 0; row < AnyTile::kRows; row += 32 / kAcross) {
    const uint64_t source = __shfl_sync(kAllLanes, address, holder + row + own_row) + own_byte;
    // Not a sum: given a cache policy, ptxas before 13.4 miscompiles a cp.async whose destination
    // it can split into a uniform and a lane's part.
    const uint32_t first =
        start ^ AnyTile::Swizzle::apply((row % 8 + own_row) * kPanelBytes + own_byte);
    FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
      const int bytes = exists(row + own_row, own_byte + panel * kPanelBytes) ? 16 : 0;
      const uint32_t to = first + (AnyTile::kRows * panel + row / 8 * 8) * kPanelBytes;
      const uint64_t from = source + panel * kPanelBytes;
      if constexpr (WholeLines) {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                     :
                     : "r"(to), "l"(from), "r"(bytes), "l"(policy));
      } else {
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                     :
                     : "r"(to), "l"(from), "r"(bytes), "l"(policy));
      }
    }
  }
}

}  // namespace fa::portable
