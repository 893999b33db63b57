// An FP8 cache under 16-bit queries. The producer widens K and V to fp16, which takes one
// instruction for two values, and the consumers bring Q to fp16 too.
//
// All four warps of the producer do the same, each for a quarter of a tile's rows. A thread
//   1. copies 16 bytes at a time into shared memory, with cp.async, for any page size;
//   2. waits for its own copies, so it needs no barrier;
//   3. reads them back, and writes 32 bytes of the tile for each.
// Four lanes take 64 values of a row, so eight lanes write to all banks. Tiles that
// support/widen.cuh has widened ahead come by TMA instead.
#pragma once

#include "hopper/forward/pages.cuh"
#include "hopper/frame/wgmma.cuh"
#include "shared/fp8_cache.cuh"
#include "shared/softmax.cuh"
#include "shared/widened_keys.cuh"

namespace fa::hopper {

// Where a tile's bytes wait, if not in the tile itself.
template <class AnyTile>
struct StagedBytes {
  uint4 vectors[AnyTile::kRows / 32 * AnyTile::kPanels][kWarpgroupThreads];
};

// One warp's part in loading and widening tiles of Rows keys.
template <int Rows>
class Widener {
  static constexpr int kOwnRows = Rows / kWarpgroupWarps, kGroups = kOwnRows / 8;

 public:
  FA_DEVICE Widener(const Pass& p, const Job& job) : p_(p), job_(job) {}

  // Starts to find the rows of the tile that the next copies take. A lane has one.
  FA_DEVICE void look_up(int tile) {
    const Span& keys = job_.sequence.k;
    first_ = uniform(job_.tiles.begin + tile * Rows + thread_index() / 32 * kOwnRows);
    page_ = p_.cache.page_table && keys.length > 0
                ? look_up_page(p_.cache, keys.batch, keys.start + own_key()).page
                : keys.batch;
  }

  // As `spoil` does, but four warps may do so at once.
  FA_DEVICE void check_page() const {
    const Sequence& s = job_.sequence;
    const int key = __reduce_min_sync(kAllLanes, if_pageless(p_.cache, page_, own_key()));
    if (key == kMaxLength || s.k.length == 0) [[likely]]
      return;
    if (lane() == 0)
      atomicMin(const_cast<int*>(&s.spoiled), first_to_reach(p_.window, key) - s.diagonal);
  }

  // Memory is read in units of 64 bytes.
  FA_DEVICE void prefetch(const Tensor& from, int width) const {
    const char* row = own_row(from);
    FA_ROLLED for (int byte = thread_index() % 32 / kOwnRows * 64; byte < width;
                   byte += 32 / kOwnRows * 64) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + byte));
    }
  }

  // `bytes` is a tile's StagedBytes, or the tile.
  template <class AnyTile, class Bytes>
  FA_DEVICE void copy(Bytes& bytes, const Tensor& from, int width) const {
    using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>;
    const uint64_t found = uint64_t(own_row(from));
    const int own = thread_index() % 32, rows = job_.sequence.k.length - first_ - own / 4;
    const uint32_t to = start_of(bytes);
    FA_UNROLL for (int group = 0; group < kGroups; ++group) {
      const uint64_t source = __shfl_sync(kAllLanes, found, 8 * group + own / 4) + own % 4 * 16;
      FA_UNROLL for (int panel = 0; panel < AnyTile::kPanels; ++panel) {
        Copy::copy(*reinterpret_cast<const cute::uint128_t*>(source + 64 * panel),
                   shared_unit(to + offset_in(bytes, panel * kGroups + group)),
                   8 * group < rows && 64 * panel < width - own % 4 * 16);
      }
    }
  }

  template <class AnyTile, class Bytes>
  static FA_DEVICE void widen(AnyTile& tile, Bytes& bytes) {
    // As many as the producer's registers allow.
    constexpr int kVectors = kGroups * AnyTile::kPanels, kInFlight = kVectors > 8 ? 4 : 2;
    const uint32_t source = start_of(bytes), target = start_of(tile);
    const auto vector = [](uint32_t address) -> uint4& {
      return reinterpret_cast<uint4&>(shared_unit(address));
    };
    FA_ROLLED for (int first = 0; first < kVectors; first += kInFlight) {
      uint4 x[kInFlight];
      const uint32_t from = source + offset_in(bytes, first), to = target + offset_in(tile, first);
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) x[i] = vector(from + offset_in(bytes, i));
      FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
        vector(to + offset_in(tile, i)) = widened<fp16>({x[i].x, x[i].y});
        vector((to ^ 16) + offset_in(tile, i)) = widened<fp16>({x[i].z, x[i].w});
      }
    }
    fence_async_proxy();
  }

 private:
  // No key before the job's lowest is read: its page may be freed.
  FA_DEVICE int own_key() const {
    return clamp(first_ + thread_index() % kOwnRows, job_.lowest_key, job_.sequence.k.length - 1);
  }

  FA_DEVICE const char* own_row(const Tensor& from) const {
    const Cache& cache = p_.cache;
    int row = job_.sequence.k.start + max(own_key(), 0);
    if (cache.page_table) row -= cache.page_size.divide(row) * cache.page_size.value;
    return from.at(clamp(page_, 0, cache.batches - 1), row, p_.group.divide(job_.head));
  }

  // The address of a thread's first vector, and the way from there to a later one.
  template <int RowBytes>
  static FA_DEVICE uint32_t start_of(Tile<Rows, RowBytes, 128>& tile) {
    const unsigned own = thread_index();
    return cute::cast_smem_ptr_to_uint(
        &tile.at(own / 32 * kOwnRows, 0, own % 32 / 4, own % 4 * 32));
  }
  template <int RowBytes>
  static FA_DEVICE int offset_in(Tile<Rows, RowBytes, 128>&, unsigned vector) {
    return (vector / kGroups * Rows + vector % kGroups * 8) * 128;
  }
  template <class AnyTile>
  static FA_DEVICE uint32_t start_of(StagedBytes<AnyTile>& bytes) {
    return cute::cast_smem_ptr_to_uint(&bytes.vectors[0][thread_index()]);
  }
  template <class AnyTile>
  static FA_DEVICE int offset_in(StagedBytes<AnyTile>& bytes, int vector) {
    return vector * sizeof bytes.vectors[0];
  }

  const Pass& p_;
  const Job& job_;
  int first_, page_;
};

// Each of the next three loads tiles of a job's K and V. `done` counts the tiles of all jobs, and
// started() follows the copies of the job's first.

// The leading tiles that were widened ahead, by TMA. Returns their number.
template <class C, class Started>
FA_DEVICE int load_copied(const ForwardParams& params, const TensorMaps& maps,
                          typename C::Storage& shared, const Job& job, int& done, Started started) {
  constexpr int kOwnRows = C::kKeys / kWarpgroupWarps;
  const CopiedKeys copied(params, job.sequence);
  int tile = 0;
  FA_ROLLED for (; tile < job.tiles.count; tile = uniform(tile + 1)) {
    const int key = job.tiles.begin + tile * C::kKeys, row = warp() * kOwnRows;
    if (!uniform(copied.keys.holds(key, C::kKeys))) break;
    const auto load_own_rows = [&](auto& pipeline, auto& tiles, Mapped from) {
      Producer ring(pipeline, done);
      auto& stage = tiles[ring.wait()];
      uint64_t& barrier = ring.expect(sizeof stage / kWarpgroupWarps);
      const Place place(from.tensor, copied.rows, key - copied.keys.begin + row,
                        params.pass.group.divide(job.head));
      if (lane() == 0) copy_boxes<fp16>(stage, row, barrier, from.map, place);
    };
    load_own_rows(shared.k_pipeline, shared.k, {maps.k, params.widened.k});
    load_own_rows(shared.v_pipeline, shared.v, {maps.v, params.widened.v});
    if (tile == 0) started();
    done = uniform(done + 1);
  }
  return tile;
}

// The tiles from `tile` on, where there is room for staged bytes. Those are copied again as soon as
// they are read, so K's are on their way while V is widened, and the other way round.
template <class C, class Started>
FA_DEVICE void load_through_bytes(const Pass& p, typename C::Storage& shared, const Job& job,
                                  int tile, int& done, Started started) {
  Widener<C::kKeys> rows(p, job);
  // In the first round there is nothing to widen, and in the last nothing to copy.
  FA_ROLLED for (bool widens = false;; widens = true, tile = uniform(tile + 1)) {
    const bool copies = tile < job.tiles.count;
    if (copies) rows.look_up(tile);
    const auto step = [&](auto& pipeline, auto& tiles, auto& bytes, const Tensor& from, int width) {
      if (widens) {
        Producer ring(pipeline, done);
        cute::cp_async_wait<1>();
        rows.widen(tiles[ring.wait()], bytes);
        ring.commit();
      }
      if (copies) rows.template copy<typename C::KeyTile>(bytes, from, width);
      cute::cp_async_fence();
    };
    step(shared.k_pipeline, shared.k, shared.k_bytes, p.k, p.head_dim);
    if (copies) rows.prefetch(p.v, p.value_dim);
    step(shared.v_pipeline, shared.v, shared.v_bytes, p.v, p.value_dim);
    done = uniform(done + widens);
    if (!copies) return;
    rows.check_page();
    if (tile == 0) started();
  }
}

// The same where the bytes are copied into their tile. While one is widened, the next is on its way
// to L2.
template <class C, class Started>
FA_DEVICE void load_in_place(const Pass& p, typename C::Storage& shared, const Job& job, int tile,
                             int& done, Started started) {
  Widener<C::kKeys> rows(p, job);
  rows.look_up(tile);
  FA_ROLLED for (; tile < job.tiles.count; tile = uniform(tile + 1)) {
    Producer k_ring(shared.k_pipeline, done), v_ring(shared.v_pipeline, done);
    auto& k = shared.k[k_ring.wait()];
    auto& v = shared.v[v_ring.wait()];
    rows.template copy<std::remove_reference_t<decltype(k)>>(k, p.k, p.head_dim);
    rows.template copy<std::remove_reference_t<decltype(v)>>(v, p.v, p.value_dim);
    cute::cp_async_fence();
    rows.check_page();
    if (tile + 1 < job.tiles.count) {
      rows.look_up(tile + 1);
      rows.prefetch(p.k, p.head_dim);
      rows.prefetch(p.v, p.value_dim);
    }
    if (tile == 0) started();
    cute::cp_async_wait<0>();
    rows.widen(k, k);
    k_ring.commit();
    rows.widen(v, v);
    v_ring.commit();
    done = uniform(done + 1);
  }
}

template <class C, class Started>
FA_DEVICE void load_widened(const ForwardParams& params, const TensorMaps& maps,
                            typename C::Storage& shared, const Job& job, int& done,
                            Started started) {
  const int copied =
      params.widened.keys_per_query ? load_copied<C>(params, maps, shared, job, done, started) : 0;
  if (copied == job.tiles.count) return;
  if constexpr (requires { shared.k_bytes; }) {
    load_through_bytes<C>(params.pass, shared, job, copied, done, started);
  } else {
    load_in_place<C>(params.pass, shared, job, copied, done, started);
  }
}

// A warpgroup rewrites its 64 rows of type T in fp16. A row that is too large or too small for that
// is scaled by a power of two. Returns what undoes that, for each of the thread's two rows.
template <class T, class AnyTile>
FA_DEVICE RowFactors rewrite_in_fp16(AnyTile& tile, int warpgroup) {
  RowFactors undo{1, 1};
  if constexpr (!std::is_same_v<T, fp16>) {
    FA_UNROLL for (int r = 0; r < 2; ++r) {
      const auto each = [&](auto visit) {
        FA_ROLLED for (int byte = 0; byte < 128 * AnyTile::kPanels; byte += 64) {
          visit(tile.template at<uint4>(0, byte, warpgroup_row(r), thread_index() % 4 * 16));
        }
      };
      float top = 0;
      each([&](uint4 x) {
        FA_UNROLL for (const uint32_t pair : {x.x, x.y, x.z, x.w}) {
          top = fmaxf(top, fmaxf(fabsf(from_pair<T>(pair).x), fabsf(from_pair<T>(pair).y)));
        }
      });
      top = max_lanes<4>(top);
      const float gain = top == 0 || (0x1p-8f <= top && top < 0x1p15f) ? 1 : gain_into_fp16(top);
      const auto scaled = [&](uint32_t pair) {
        return to_pair<fp16>(from_pair<T>(pair).x * gain, from_pair<T>(pair).y * gain);
      };
      each([&](uint4& x) {
        const uint4 old = x;
        x = {scaled(old.x), scaled(old.y), scaled(old.z), scaled(old.w)};
      });
      undo.factor[r] = __int_as_float((254 << 23) - __float_as_int(gain));
    }
    fence_async_proxy();
    WarpgroupBarriers::sync(warpgroup);
  }
  return undo;
}

}  // namespace fa::hopper
