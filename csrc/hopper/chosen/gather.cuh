// The producer of the latent kernels. A job is one query with up to 64 heads, and all four warps
// gather its keys with cp.async, 16 rows of a tile each. Without indices, a slot is its own key,
// and a job has the tiles of its band.
#pragma once

#include "hopper/chosen/gathered.cuh"
#include "hopper/chosen/jobs.cuh"
#include "hopper/chosen/warp_rows.cuh"
#include "hopper/forward/pages.cuh"

namespace fa::hopper {

// Gives a job its part of the tiles up to the last that names a key. An indexer pads the rows of
// early queries and of short sequences at their end. The whole warp must call.
FA_DEVICE Job with_gathered_tiles(const Pass& p, const Indices& indices, Job job) {
  constexpr int kInFlight = 4;
  if (!job.exists || !indices.data) return job;
  const IndexRow row = entries_of(p, indices, job);
  const Range seen = keys_in_band(p, job);
  int used = 0;
  FA_ROLLED for (int end = indices.entries; end > 0 && used == 0; end -= 32 * kInFlight) {
    const auto index = [&](int i) { return max(end - 32 * (kInFlight - i) + lane(), 0); };
    IndexRow::Entry entries[kInFlight];
    FA_UNROLL for (int i = 0; i < kInFlight; ++i) entries[i] = row.entry(index(i));
    FA_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (row.first_key(entries[i], seen) != kNoKey) used = index(i) + 1;
    }
    used = __reduce_max_sync(kAllLanes, used);
  }
  job.tiles = TileRange{0, ceil_div(used << indices.key_shift, kChosenKeys)}.part<kChosenKeys>(
      job.part.index, job.part.count);
  return job;
}

// The route through a job's tiles: where it starts, and which slot follows which.
struct Straight {
  static FA_DEVICE Job start(Job job) { return job; }
  static FA_DEVICE int after(const Job&, int slot) { return slot + kChosenKeys; }
  static FA_DEVICE void count_tile() {}
};

template <class Tiles, bool Cached>
class Gatherer {
 public:
  FA_DEVICE Gatherer(const Pass& p, const Indices& indices, bool fp8, Tiles& tiles, int warp)
      : p_(p), indices_(indices), fp8_(fp8), tiles_(tiles), first_row_(16 * warp) {}

  // A load returns only after the copies before it. So a tile's entries are asked for two tiles
  // ahead and its pages one, and neither is used before the copies in between have started.
  template <class Route, class AfterFirstTile>
  FA_DEVICE void run(const Job& job, Route route, AfterFirstTile after_first_tile) {
    if (job.tiles.count == 0) return;
    const IndexRow row = entries_of(p_, indices_, job);
    const Range seen = keys_in_band(p_, job);
    int slot = job.tiles.begin + first_row_ + lane() % 16;
    IndexRow::Entry entry = row.entry_of_slot(route.after(job, slot));
    const auto key_of = [&](IndexRow::Entry given) {
      return row.key(indices_.data ? given : IndexRow::Entry{uint32_t(slot)}, slot, seen);
    };
    int key = key_of(row.entry_of_slot(slot));
    PagedRow place = place_of_key<Cached>(p_.cache, job.sequence.k, key);
    FA_ROLLED for (int tile = 0; tile < job.tiles.count; ++tile) {
      slot = route.after(job, slot);
      const int next_key = key_of(entry);
      const PagedRow next_place = place_of_key<Cached>(p_.cache, job.sequence.k, next_key);
      entry = row.entry_of_slot(route.after(job, slot));
      const int head = p_.group.divide(job.head);
      if (Cached && p_.cache.page_table) spoil(p_, job, if_pageless(p_.cache, place.page, key));
      Cached&& fp8_ ? copy_tile<Cached>(key, place, head) : copy_tile<false>(key, place, head);
      route.count_tile();
      if (tile == 0) after_first_tile();
      key = next_key, place = next_place;
    }
  }

  // Before the warp ends.
  static FA_DEVICE void drain() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  // Lane i and i + 16 know the warp's row i. FP8 arrives in the tile, and is widened there.
  template <bool Fp8>
  FA_DEVICE void copy_tile(int key, PagedRow place, int head) {
    using Rows = WarpRows<typename Tiles::T, Fp8>;
    const Rows rows(first_row_, key != kNoKey);
    const char* v = row_at<Cached>(p_.cache, p_.v, place, head);
    Producer first(tiles_.pipelines[0], done_), second(tiles_.pipelines[1], done_);
    const int stage = first.wait();
    if (lane() < 16) tiles_.keys[stage][first_row_ + lane()] = key;
    if constexpr (Tiles::kLatent) {
      rows.copy(tiles_.k[stage], row_at<Cached>(p_.cache, p_.k, place, head), p_.head_dim);
    }
    rows.copy(tiles_.v[stage][0], v, p_.value_dim);
    Fp8 ? cute::cp_async_fence() : first.commit_copies();
    second.wait();
    rows.copy(tiles_.v[stage][1], v + Rows::kBytes * kHalfColumns, p_.value_dim - kHalfColumns);
    if constexpr (Fp8) {
      cute::cp_async_fence();
      wait_for_copies<1>();
      if constexpr (Tiles::kLatent) rows.widen(tiles_.k[stage]);
      rows.widen(tiles_.v[stage][0]);
      first.commit_copies();
      wait_for_copies<0>();
      rows.widen(tiles_.v[stage][1]);
    }
    second.commit_copies();
    done_ = uniform(done_ + 1);
  }

  const Pass& p_;
  const Indices& indices_;
  const bool fp8_;
  Tiles& tiles_;
  const int first_row_;
  int done_ = 0;  // tiles, of all jobs
};

// The whole producer. plan(index) makes a job, and each_owned(visit) calls visit(tile, mapped) for
// each tensor of which a job keeps its heads' rows. Those tiles are free only after the first tile
// of keys is, so the rows go as far as L2 before that. Each is read once, and is evicted first.
template <class T, bool Cached, class Params, class Storage, class Route, class Plan,
          class EachOwned>
FA_DEVICE void produce_gathered(const Params& params, Storage& shared, int own_warp, Route route,
                                Plan plan, EachOwned each_owned) {
  const Pass& p = params.pass;
  bool fp8 = false;
  if constexpr (Cached) fp8 = params.fp8_cache;
  Gatherer<decltype(shared.gathered), Cached> gatherer(p, params.indices, fp8, shared.gathered,
                                                       own_warp);
  Producer owned(shared.owned_pipeline);
  const auto serve = [&](const Job& job) {
    const auto place = [&](Mapped from) {
      return QueryTile{job, p, params.fold}.place(from.tensor, 0);
    };
    if (own_warp == 1 && lane() == 0 && job.tiles.count > 0) {
      each_owned([&]<class AnyTile>(AnyTile&, Mapped from) {
        prefetch_boxes<T, AnyTile>(from.map, place(from));
      });
    }
    gatherer.run(job, route, [&] {
      if (own_warp != 1) return;
      int panels = 0;
      each_owned([&](auto& tile, Mapped) { panels += tile.kPanels; });
      owned.wait();
      uint64_t& barrier = owned.expect(params.fold.rows * 128 * panels);
      if (lane() != 0) return;
      each_owned([&](auto& tile, Mapped from) {
        copy_boxes<T>(tile, 0, barrier, from.map, place(from), kEvictFirst);
      });
    });
  };
  if (own_warp == 0) {
    lead_jobs(
        shared.queue, params.schedule, [&] { return params.schedule.count; },
        [&](int index) { return route.start(with_gathered_tiles(p, params.indices, plan(index))); },
        serve);
  } else {
    follow_jobs(shared.queue, serve);
  }
  gatherer.drain();
}

}  // namespace fa::hopper
