// Tiles from caches that load.cuh cannot copy as they are: those of FP8, and those whose rows are
// aligned to only 4 bytes. From sm_80 on.
//
// A thread has the same 16 bytes of a tile as in load_tile. It copies eight FP8 values into that
// place, and later widens them there. So it waits only for its own copies, and needs no barrier.
#pragma once

#include "portable/load.cuh"
#include "shared/fp8_cache.cuh"

namespace fa::portable {

// Copies 4 or 8 bytes, or zeros.
template <int Bytes>
FA_DEVICE void copy_small(char* to, const char* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "n"(Bytes),
                 "r"(exists ? Bytes : 0)
               : "memory");
}

template <int Threads, class AnyTile>
struct OwnPlaces {
  static constexpr int kPanelBytes = AnyTile::kPanelBytes, kAcross = kPanelBytes / 16;
  static constexpr int kDown = Threads / kAcross;
  static_assert(AnyTile::kRows % kDown == 0 || kDown % AnyTile::kRows == 0, "Rows divide evenly.");

  const unsigned thread = unsigned(opaque(threadIdx.x)) % Threads;
  const int first_row = thread / kAcross, first_column = thread % kAcross * 8;

  FA_DEVICE bool exist() const { return kDown <= AnyTile::kRows || first_row < AnyTile::kRows; }

  FA_DEVICE char* place(AnyTile& tile, int row, int panel) const {
    return &tile.template at<char>(row, panel * kPanelBytes, first_row, 2 * first_column);
  }
  // Odd rows use the second half, so that 16 lanes reach all banks.
  FA_DEVICE char* bytes(AnyTile& tile, int row, int panel) const {
    return place(tile, row, panel) + first_row % 2 * 8;
  }
  FA_DEVICE int column(int panel) const { return first_column + panel * kPanelBytes / 2; }
};

// As the destination of load_tile: a tile that receives FP8 values.
template <class AnyTile>
struct Fp8Into {
  AnyTile tile;
};

template <class AnyTile>
FA_DEVICE Fp8Into<AnyTile>& fp8_into(AnyTile& tile) {
  return reinterpret_cast<Fp8Into<AnyTile>&>(tile);
}

template <int Threads, class AnyTile, class SourceOf>
FA_DEVICE void load_tile(Fp8Into<AnyTile>& to, int width, SourceOf source_of) {
  const OwnPlaces<Threads, AnyTile> own;
  if (!own.exist()) return;
  FA_UNROLL for (int row = 0; row < AnyTile::kRows; row += own.kDown) {
    const SourceRow source = source_of(own.first_row, row);
    FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
      copy_small<8>(own.bytes(to.tile, row, panel), source.data + own.column(panel),
                    source.exists && own.column(panel) < width);
    }
  }
}

// The same for rows of so many `bytes`, of FP8 or of 16 bits, in copies of 4.
template <int Threads, class AnyTile, class SourceOf>
FA_DEVICE void load_words(AnyTile& tile, bool fp8, int bytes, SourceOf source_of) {
  const OwnPlaces<Threads, AnyTile> own;
  if (!own.exist()) return;
  FA_ROLLED for (int row = 0; row < AnyTile::kRows; row += own.kDown) {
    const SourceRow source = source_of(own.first_row, row);
    FA_ROLLED for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
      char* to = fp8 ? own.bytes(tile, row, panel) : own.place(tile, row, panel);
      const int first = own.column(panel) * (fp8 ? 1 : 2);
      FA_UNROLL for (int byte = 0; byte < 16; byte += 4) {
        if (fp8 && byte >= 8) break;
        copy_small<4>(to + byte, source.data + first + byte, source.exists && first + byte < bytes);
      }
    }
  }
}

// Once the thread's copies have arrived.
template <class T, int Threads, class AnyTile>
FA_DEVICE void widen_tile(AnyTile& tile) {
  const OwnPlaces<Threads, AnyTile> own;
  constexpr int kPanels = AnyTile::kPanels, kCount = ceil_div(AnyTile::kRows, own.kDown) * kPanels;
  constexpr int kInFlight = kCount % 4 ? kCount % 2 ? 1 : 2 : 4;
  asm volatile("" ::: "memory");  // CuTe's wait does not tell the compiler that it orders memory
  if (!own.exist()) return;
  FA_UNROLL for (int first = 0; first < kCount; first += kInFlight) {
    uint2 x[kInFlight];
    FA_UNROLL for (int i = first; i < first + kInFlight; ++i) {
      x[i - first] =
          *reinterpret_cast<uint2*>(own.bytes(tile, i / kPanels * own.kDown, i % kPanels));
    }
    FA_UNROLL for (int i = first; i < first + kInFlight; ++i) {
      *reinterpret_cast<uint4*>(own.place(tile, i / kPanels * own.kDown, i % kPanels)) =
          widened<T>(x[i - first]);
    }
  }
}

}  // namespace fa::portable
