// Copies rows of K and V from anywhere into tiles. Where a slot names no key, nothing is read and
// its row arrives as zeros.
#pragma once

#include "portable/chosen/params.h"
#include "portable/streamed_rows.cuh"
#include "shared/fp8_cache.cuh"
#include "shared/indices.cuh"

namespace fa::portable {

template <int Keys, int HeadDim, int ValueDim>
struct GatheredKeys {
  static constexpr int kKeys = Keys;
  Tile<Keys, 2 * HeadDim> k;
  Tile<Keys, 2 * ValueDim> v;

  FA_DEVICE auto& values(bool k_is_v) {
    if constexpr (HeadDim == ValueDim) {
      return k_is_v ? k : v;
    } else {
      return v;
    }
  }
};

// A warp's Rows rows of a tile, from row `first`. Adjacent lanes take adjacent units of 16 bytes.
template <int Rows>
class WarpRows {
  static constexpr int kAcross = 8, kDown = 32 / kAcross;
  static_assert(Rows % kDown == 0, "A copy covers one panel of four rows.");

 public:
  FA_DEVICE explicit WarpRows(int first) : first_(first) {}

  // Lane `holder` + i has the address of row i, and that bit of `present` says whether it exists.
  // An e4m3 row fills the first half of each unit.
  template <bool Fp8, class AnyTile>
  FA_DEVICE void copy(AnyTile& tile, const char* address, unsigned present, int holder,
                      int width) const {
    constexpr int kBytes = Fp8 ? 1 : 2;
    const unsigned own = opaque(threadIdx.x) % 32u;
    const int own_row = own / kAcross, own_column = own % kAcross * 8;
    FA_UNROLL for (int row = 0; row < Rows; row += kDown) {
      const int source = holder + row + own_row;
      const char* from = reinterpret_cast<const char*>(
          __shfl_sync(kAllLanes, uint64_t(address), source) + own_column * kBytes);
      const int left = present >> source & 1 ? width - own_column : 0;
      FA_UNROLL for (int column = 0; column < 64 * AnyTile::kPanels; column += 64) {
        cute::uint128_t& to = unit(tile, row + own_row, column, own_column);
        if constexpr (Fp8) {
          cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint64_t>::copy(
              *reinterpret_cast<const uint64_t*>(from + column), reinterpret_cast<uint64_t&>(to),
              column < left);
        } else {
          copy_vector(to, from + 2 * column, column < left);
        }
      }
    }
  }

  // The same for rows of so many bytes that are aligned to only four.
  template <class AnyTile>
  FA_DEVICE void copy_words(AnyTile& tile, const char* address, unsigned present, int holder,
                            int bytes, bool fp8) const {
    const int shift = fp8 ? 3 : 4;  // from a byte of the row to its unit
    FA_ROLLED for (int row = 0; row < Rows; ++row) {
      const uint64_t from = __shfl_sync(kAllLanes, uint64_t(address), holder + row);
      const int left = present >> (holder + row) & 1 ? bytes : 0;
      FA_ROLLED for (int byte = 4 * lane(); byte < 8 * AnyTile::kPanels << shift; byte += 128) {
        const int index = byte >> shift;
        auto* to = reinterpret_cast<uint32_t*>(&unit(tile, row, index / 8 * 64, index % 8 * 8));
        cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint32_t>::copy(
            *reinterpret_cast<const uint32_t*>(from + byte), to[(byte - (index << shift)) / 4],
            byte < left);
      }
    }
  }

  // The warp widens the e4m3 that it copied itself, in place. So no other warp need wait before.
  template <class T, class AnyTile>
  FA_DEVICE void widen(AnyTile& tile) const {
    const unsigned own = opaque(threadIdx.x) % 32u;
    __syncwarp();
    FA_ROLLED for (int row = own / kAcross; row < Rows; row += kDown) {
      FA_UNROLL for (int column = 0; column < 64 * AnyTile::kPanels; column += 64) {
        uint4& both = reinterpret_cast<uint4&>(unit(tile, row, column, own % kAcross * 8));
        both = widened<T>(reinterpret_cast<uint2&>(both));
      }
    }
  }

 private:
  template <class AnyTile>
  FA_DEVICE cute::uint128_t& unit(AnyTile& tile, int row, int column, int own_column) const {
    static_assert(AnyTile::kPanelBytes == 128);
    return tile.at(0, 2 * column, first_ + row, 2 * own_column);
  }

  int first_;
};

// One of Warps warps that fill a stage together; each needs four rows, so some may rest. Lanes 0 to
// 15 find rows of K, and the others those of V. A row's page is looked up one stage ahead, and its
// entry two.
template <class Stage, int Warps, bool Cached>
class Gather {
  static constexpr int kRows = Stage::kKeys < 4 * Warps ? 4 : Stage::kKeys / Warps;
  static_assert(kRows <= 16, "Each row has two lanes.");

 public:
  // The stages begin at the slots `first`, `first + stride` and so on, of the row of `position`.
  FA_DEVICE Gather(const Pass& p, const Gathering& gathering, const Sequence& s, int position,
                   const int& kv_head, const Range& seen, int first, int stride)
      : p_(p),
        gathering_(gathering),
        keys_(s.k),
        row_(gathering.indices, s.q, position, kv_head),
        kv_head_(kv_head),
        seen_(seen),
        first_row_(warp() % Warps * kRows),
        stride_(stride),
        slot_(first + first_row_ + lane() % kRows) {
    read_entry();
    advance();
  }

  // Starts the copies of the next stage, and lists its keys.
  FA_DEVICE void fetch(Stage& stage, int (&keys)[Stage::kKeys], bool fp8 = false) {
    if (rests()) return;
    const char* address = row_at<Cached>(p_.cache, lane() < 16 ? p_.k : p_.v, place_, kv_head_);
    const unsigned present = __ballot_sync(kAllLanes, key_ != kNoKey);
    if (lane() < kRows) keys[first_row_ + lane()] = key_;
    advance();
    if constexpr (Cached) {
      if (p_.cache.k_bytes) [[unlikely]]
        return copy_words(stage, address, present, fp8);
      if (fp8) return copy<true>(stage, address, present);
    }
    copy<false>(stage, address, present);
  }

  // Follows the wait for a stage of e4m3.
  template <class T>
  FA_DEVICE void widen(Stage& stage) const {
    if (rests()) return;
    const WarpRows<kRows> rows(first_row_);
    rows.template widen<T>(stage.k);
    if (!gathering_.k_is_v) rows.template widen<T>(stage.v);
  }

 private:
  FA_DEVICE bool rests() const {
    return kRows * Warps > Stage::kKeys && first_row_ >= Stage::kKeys;
  }

  FA_DEVICE void read_entry() {
    entry_ = Cached || gathering_.indices.data ? row_.entry_of_slot(slot_)
                                               : IndexRow::Entry{uint32_t(seen_.begin + slot_), 0};
  }

  FA_DEVICE void advance() {
    key_ = row_.key(entry_, slot_, seen_);
    place_ = place_of_key<Cached>(p_.cache, keys_, key_);
    slot_ += stride_;
    read_entry();
  }

  template <bool Fp8>
  FA_DEVICE void copy(Stage& stage, const char* address, unsigned present) const {
    const WarpRows<kRows> rows(first_row_);
    const auto copy_rows = [&](auto& tile, int holder, int width) {
      if constexpr (Warps == 1 && !Fp8) {
        using AnyTile = std::remove_reference_t<decltype(tile)>;
        static_assert(AnyTile::kRows == kRows && AnyTile::kPanelBytes == 128);
        stream_rows<true>(tile, uint64_t(address), holder, gathering_.policy,
                          [&](int row, int byte) {
                            return byte < (present >> (holder + row) & 1 ? 2 * width : 0);
                          });
      } else {
        rows.template copy<Fp8>(tile, address, present, holder, width);
      }
    };
    copy_rows(stage.k, 0, p_.head_dim);
    if (!gathering_.k_is_v) copy_rows(stage.v, 16, p_.value_dim);
  }

  FA_DEVICE void copy_words(Stage& stage, const char* address, unsigned present, bool fp8) const {
    const WarpRows<kRows> rows(first_row_);
    rows.copy_words(stage.k, address, present, 0, p_.cache.k_bytes, fp8);
    if (!gathering_.k_is_v) rows.copy_words(stage.v, address, present, 16, p_.cache.v_bytes, fp8);
  }

  const Pass& p_;
  const Gathering& gathering_;
  const Span& keys_;
  const IndexRow row_;
  const int& kv_head_;
  const Range& seen_;
  const int first_row_, stride_;
  int slot_, key_;
  IndexRow::Entry entry_;
  PagedRow place_;
};

// The slots that a tile visits, if its queries see any key.
FA_DEVICE int count_slots(const Indices& indices, Range seen) {
  return indices.data && seen.size() ? indices.entries << indices.key_shift : seen.size();
}

}  // namespace fa::portable
