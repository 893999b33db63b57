// Tiles of K and V from a paged cache: by TMA where a page holds whole boxes, and else gathered.
// Both look their pages up before they wait for the stage.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "hopper/frame/jobs.cuh"
#include "shared/tile.cuh"

namespace fa::hopper {

// The job's queries get NaN from the first that would see a page that does not exist.
// Consumers read that in their epilogue, so the leader calls this before
// it fills the stage of K. Each lane gives a key without a page, or kMaxLength. It has no branch,
// which would cost the leader its uniform registers.
FA_DEVICE void spoil(const Pass& p, const Job& job, int pageless) {
  const int key = __reduce_min_sync(kAllLanes, pageless);
  const int query = first_to_reach(p.window, key) - job.sequence.diagonal;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p st.volatile.shared.s32 [%0], %1; }"
               :
               : "r"(cute::cast_smem_ptr_to_uint(&job.sequence.spoiled)),
                 "r"(min(query, job.sequence.spoiled)), "r"(int(key < kMaxLength))
               : "memory");
}

FA_DEVICE int if_pageless(const Cache& cache, int page, int key) {
  return has_page(cache, page) ? kMaxLength : key;
}

// `box` is at least 8, and divides the page, the tile and `first`. A lane copies one box. Given
// `checked`, a page that does not exist spoils the job.
template <class T, class AnyTile, int Stages>
FA_DEVICE void load_pages(Producer<Stages>& ring, AnyTile (&tiles)[Stages], Mapped from,
                          const Cache& cache, int box, const Job& job, int head, int first,
                          uint64_t policy, const Pass* checked = nullptr) {
  const Span& keys = job.sequence.k;
  const int row = lane() * box;
  const int left = first + row + box > job.lowest_key ? keys.length - first - row : 0;
  const bool copies = row < AnyTile::kRows;
  const PagedRow place =
      copies && left > 0 ? look_up_page(cache, keys.batch, keys.start + first + row) : PagedRow{};
  if (checked) spoil(*checked, job, if_pageless(cache, place.page, first + row));
  // A page that does not exist has no rows, so TMA fills its boxes with zeros.
  const Span page = has_page(cache, place.page)
                        ? Span{place.page, 0, clamp(place.row + left, 0, cache.page_size.value)}
                        : Span{};
  AnyTile& tile = tiles[ring.wait()];
  uint64_t& barrier = ring.expect(sizeof(AnyTile));
  if (copies)
    copy_boxes<T>(tile, row, barrier, from.map, Place(from.tensor, page, place.row, head), policy);
}

// Each lookup above would otherwise wait for DRAM.
FA_DEVICE void prefetch_page_table(const Cache& cache, const Job& job, int tile_keys) {
  const Span& keys = job.sequence.k;
  const int* table = cache.page_table + keys.batch * cache.page_table_stride;
  const int end = min(job.tiles.begin + job.tiles.count * tile_keys, keys.length);
  if (end <= 0) return;
  const int last = cache.page_size.divide(keys.start + end - 1);
  FA_ROLLED for (int entry = cache.page_size.divide(keys.start + job.tiles.begin) + 8 * lane();
                 entry <= last; entry += 8 * 32) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(table + entry));
  }
  __syncwarp();
}

// One warp's part in gathering tiles with cp.async, for any page size and any first key. A warp
// issues few instructions beside the consumers, so Warps of them share each tile's rows. With
// Checks, it also checks the pages of all rows.
template <class T, class AnyTile, int Warps, bool Checks = false>
class Gather {
  static constexpr int kRows = AnyTile::kRows, kShare = ceil_div(kRows, 16 * Warps) * 16;

 public:
  // `sources` is shared memory for the address of each row.
  FA_DEVICE Gather(const Pass& p, const Tensor& from, const int& dim, const char** sources,
                   int warp)
      : p_(p), from_(from), dim_(dim), sources_(sources), begin_(warp * kShare) {}

  // The rows of one tile are found while the copies of the tile before are in flight.
  template <int Stages>
  FA_DEVICE void run(Producer<Stages>& ring, AnyTile (&tiles)[Stages], const Job& job) const {
    FA_ROLLED for (int tile = 0;; tile = uniform(tile + 1)) {
      const int first = job.tiles.begin + tile * kRows;
      if (tile < job.tiles.count) {
        if (Checks) check_pages(job, first);
        find_rows(job, first);
      }
      if (tile > 0) {
        cute::cp_async_wait<0>();
        fence_async_proxy();
        ring.commit();
      }
      if (tile == job.tiles.count) return;
      AnyTile& stage = tiles[ring.wait()];
      const int rows = job.sequence.k.length - first;
      rows >= kRows&& dim_ == 128 / sizeof(T) * AnyTile::kPanels ? copy_rows<true>(stage, rows)
                                                                 : copy_rows<false>(stage, rows);
    }
  }

 private:
  FA_DEVICE int end() const { return min(begin_ + kShare, kRows); }

  FA_DEVICE void find_rows(const Job& job, int first) const {
    const Span& keys = job.sequence.k;
    FA_ROLLED for (int row = begin_ + thread_index() % 32; row < end(); row += 32) {
      const int key = max(first + row, job.lowest_key);
      const PagedRow found = key < keys.length ? readable_page(p_.cache, keys, key) : PagedRow{};
      const char* source = from_.at(found.page, found.row, p_.group.divide(job.head));
      // The four rows in sixteen that one lane will copy lie together.
      sources_[(row & ~15) + (row & 3) * 4 + (row >> 2 & 3)] = source;
    }
    __syncwarp();
  }

  // Its loads are in flight together, and leave the tile's entries in L1 for find_rows.
  FA_DEVICE void check_pages(const Job& job, int first) const {
    const Cache& cache = p_.cache;
    const Span& keys = job.sequence.k;
    const int begin = max(first, job.lowest_key), end = min(first + kRows, keys.length);
    const int own = cache.page_size.divide(keys.start + begin) + thread_index() % 32;
    const int last = begin < end ? cache.page_size.divide(keys.start + end - 1) : -1;
    const int* entries = cache.page_table + keys.batch * cache.page_table_stride + own;
    int missing = -1;
    FA_UNROLL for (int i = (kRows - 1) / 32 * 32; i >= 0; i -= 32) {
      if (!has_page(cache, own + i <= last ? entries[i] : 0)) missing = own + i;
    }
    const int key = max(missing * cache.page_size.value - keys.start, begin);
    spoil(p_, job, missing < 0 ? kMaxLength : key);
  }

  // Eight lanes copy each row. A Whole tile needs no bounds.
  template <bool Whole>
  FA_DEVICE void copy_rows(AnyTile& tile, int rows) const {
    using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>;
    const int own = thread_index() % 32, own_byte = own % 8 * 16;
    uint32_t to = cute::cast_smem_ptr_to_uint(&tile.at(begin_, 0, own / 8, own_byte));
    FA_ROLLED for (int base = begin_; base < end(); base += 16, to += 16 * 128) {
      const auto* pairs = reinterpret_cast<const ulonglong2*>(sources_ + base + own / 8 * 4);
      ulonglong2 found[2] = {pairs[0], pairs[1]};
      FA_UNROLL for (int row = 0; row < 16; row += 4) {
        // A larger head lacks the registers for all four addresses, so it loads two of them later.
        if (AnyTile::kPanels > 2 && row == 8) {
          order_memory();
          found[1] = pairs[1];
        }
        const ulonglong2& pair = found[row / 8];
        FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
          // Four rows down, the swizzle flips one bit of the address.
          Copy::copy(*reinterpret_cast<const cute::uint128_t*>((row % 8 ? pair.y : pair.x) +
                                                               own_byte + panel * 128),
                     shared_unit((to ^ row % 8 * 16) + (panel * kRows + row) * 128),
                     Whole || (base + row + own / 8 < rows &&
                               (own_byte + panel * 128) / int(sizeof(T)) < dim_));
        }
      }
    }
    cute::cp_async_fence();
    __syncwarp();
  }

  const Pass& p_;
  const Tensor& from_;
  const int& dim_;
  const char** const sources_;
  const int begin_;
};

}  // namespace fa::hopper
