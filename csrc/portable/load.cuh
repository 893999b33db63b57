// Asynchronous copies from dense, packed and paged tensors into tiles. What lies past a sequence
// or a head is never read and arrives as zeros, since a masked 0 times NaN would still be NaN.
//
// Turing has no cp.async, and its fences and waits do nothing there. A copy into a tile is then
// complete at once, and one that should overlap a product waits in the registers of an InFlight.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "shared/scores.cuh"
#include "shared/tile.cuh"

namespace fa::portable {

using cute::cp_async_fence;
using cute::cp_async_wait;

struct SourceRow {
  const char* data;
  bool exists;
};

// Copies 16 bytes, or zeros. `to` is in shared memory, except in Turing's InFlight.
FA_DEVICE void copy_vector(cute::uint128_t& to, const char* from, bool exists) {
#if __CUDA_ARCH__ < 800
  uint4 x{};
  asm volatile(  // so that it stays ahead of the product
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(int(exists)));
  memcpy(&to, &x, sizeof x);
#else
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>;
  Copy::copy(*reinterpret_cast<const cute::uint128_t*>(from), to, exists);
#endif
}

// A tile on its way: a kernel loads into to(tile), and calls land(tile) when it waits for that.
template <int Threads, class AnyTile>
struct InFlight {
#if __CUDA_ARCH__ < 800
  static constexpr int kRows = AnyTile::kRows, kPanels = AnyTile::kPanels;
  static constexpr int kPanelBytes = AnyTile::kPanelBytes;
  static constexpr int kAcross = kPanelBytes / 16, kDown = Threads / kAcross;
  static_assert(kRows % kDown == 0, "Threads copy equally many rows.");

  cute::uint128_t vectors[kRows / kDown][kPanels];

  FA_DEVICE InFlight& to(AnyTile&) { return *this; }

  FA_DEVICE void land(AnyTile& tile) const {
    const int own_row = threadIdx.x / kAcross, own_byte = threadIdx.x % kAcross * 16;
    FA_UNROLL for (int row = 0; row < kRows; row += kDown) {
      FA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        tile.at(row / 8 * 8, panel * kPanelBytes, row % 8 + own_row, own_byte) =
            vectors[row / kDown][panel];
      }
    }
  }
#else
  static FA_DEVICE AnyTile& to(AnyTile& tile) { return tile; }
  static FA_DEVICE void land(AnyTile&) {}
#endif
};

// Threads copy `width` elements of each row, with adjacent threads along a panel. A row comes from
// source_of(the thread's first row, so many rows further).
template <int Threads, class AnyTile, class SourceOf>
FA_DEVICE void load_tile(AnyTile& tile, int width, SourceOf source_of) {
  constexpr int kAcross = AnyTile::kPanelBytes / 16, kDown = Threads / kAcross;
  const unsigned thread = unsigned(opaque(threadIdx.x)) % Threads;
  const int own_row = thread / kAcross, own_byte = thread % kAcross * 16;
  FA_UNROLL for (int row = 0; row < AnyTile::kRows; row += kDown) {
    if (AnyTile::kRows % kDown != 0 && row + own_row >= AnyTile::kRows) break;
    const SourceRow source = source_of(own_row, row);
    FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
      const int byte = panel * AnyTile::kPanelBytes;
      const char* from = source.data + own_byte + byte;
      const bool exists = source.exists && own_byte + byte < 2 * width;
      if constexpr (requires { tile.vectors; }) {
        copy_vector(tile.vectors[row / kDown][panel], from, exists);
      } else {
        copy_vector(tile.at(row / 8 * 8, byte, row % 8 + own_row, own_byte), from, exists);
      }
    }
  }
}

template <int Threads, class AnyTile>
FA_DEVICE void load_rows(AnyTile& tile, const Tensor& from, const Span& span, int head, int first,
                         int width) {
  load_tile<Threads>(tile, width, [&](int own, int further) {
    return SourceRow{span.row(from, first + own, head) + further * from.row_stride,
                     further < span.length - first - own};
  });
}

// Tiles of K and V, which may be paged. Each lane looks up the page of one of its warp's rows, for
// both tensors. No page before the key `lowest` is read: it may be freed. With Masks, a page
// that does not exist may be hidden, so it gives zeros; otherwise the nearest one is read.
template <int Threads, class KeyTile, bool Masks>
class KeyLoader {
  static constexpr int kWarpRows = 32 / (KeyTile::kPanelBytes / 16);  // that one copy covers
  static constexpr int kDown = Threads / 32 * kWarpRows;
  static_assert(KeyTile::kRows <= Threads, "Each row has a lane.");

 public:
  FA_DEVICE KeyLoader(const Cache& cache, const Span& keys, int head, int lowest)
      : cache_(cache), keys_(keys), head_(head), lowest_(lowest) {}

  // Precedes the loads of the tile at `first`; by a product, if it can.
  FA_DEVICE void look_up(int first) {
    if (cache_.page_table) page_ = look_up_page(cache_, keys_.batch, own_position(first)).page;
  }

  template <class Destination>
  FA_DEVICE void load(Destination& tile, const Tensor& from, int first, int width) const {
    if (!cache_.page_table) return load_rows<Threads>(tile, from, keys_, head_, first, width);
    const uint64_t found = own_row(from, first);
    const unsigned paged = Masks ? __ballot_sync(kAllLanes, has_page(cache_, page_)) : 0;
    load_tile<Threads>(tile, width, [&](int own, int further) {
      const int holder = further / kDown * kWarpRows + own % unsigned(kWarpRows);
      return SourceRow{reinterpret_cast<const char*>(__shfl_sync(kAllLanes, found, holder)),
                       further < keys_.length - first - own && (!Masks || paged >> holder & 1)};
    });
  }

  // Brings the first 128 bytes of each row of a paged tile into L2.
  FA_DEVICE void prefetch(const Tensor& from, int first) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(own_row(from, first)));
  }

 private:
  FA_DEVICE uint64_t own_row(const Tensor& from, int first) const {
    const int position = own_position(first);
    const int row = position - cache_.page_size.divide(position) * cache_.page_size.value;
    return uint64_t(from.at(clamp(page_, 0, cache_.batches - 1), row, head_));
  }

  FA_DEVICE int own_position(int first) const {
    const unsigned thread = opaque(threadIdx.x), own = thread % 32;
    const int row = own / kWarpRows * kDown + thread / 32 * kWarpRows + own % kWarpRows;
    return keys_.start + clamp(first + row, lowest_, keys_.length - 1);
  }

  const Cache& cache_;
  const Span& keys_;
  const int head_, lowest_;
  int page_;
};

// Query rows in which the heads of a GQA group alternate, so that they share each load of K and V.
struct FoldedQueries {
  const Divisor& group;
  int kv_head, first;

  FA_DEVICE QueryRow operator[](int row) const {
    const int position = group.divide(first + row);
    return {position, (kv_head - position) * group.value + first + row};
  }

  // The positions of rows [begin, end).
  FA_DEVICE Range positions(int begin, int end) const {
    return {(*this)[begin].position, (*this)[end - 1].position + 1};
  }

  // A thread's two rows in the fragment that starts at row `start`.
  FA_DEVICE void own_rows(QueryRow (&rows)[2], int start) const {
    FA_UNROLL for (int r = 0; r < 2; ++r) rows[r] = (*this)[start + fragment_row(r)];
  }

  template <int Threads, class AnyTile>
  FA_DEVICE void load(AnyTile& tile, const Tensor& from, const Span& span, int width) const {
    load_tile<Threads>(tile, width, [&](int own, int further) {
      const auto [position, head] = (*this)[own + further];
      return SourceRow{span.row(from, position, head), position < span.length};
    });
  }
};

}  // namespace fa::portable
