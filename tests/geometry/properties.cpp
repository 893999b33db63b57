// Seeded properties of the kernels' integer geometry. Usage: properties NAME. A failure prints its
// seed.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <string>

#include "simt.h"
// The kernels' own headers need that one first.
#include "plan/call.h"
#include "portable/decode/shares.cuh"
#include "shared/block_mask.cuh"
#include "support/sort.cuh"
#include "support/split.cuh"

using namespace fa;

namespace {

int seed;
std::mt19937 generator;

#define CHECK(holds) \
  if (!(holds)) std::printf("seed %d, line %d: %s\n", seed, __LINE__, #holds), std::exit(1)

int draw(int low, int high) { return low + generator() % (int64_t{high} - low + 1); }
int pick(std::vector<int> values) { return values[draw(0, values.size() - 1)]; }

// A random call, with lengths on the host.
struct Batch {
  Batch(int most_sequences, int longest_q, int longest_k) {
    a.batch = draw(most_sequences > 1000 ? most_sequences - 40 : 1, most_sequences), a.kv_heads = draw(1, 3),
    a.heads = a.kv_heads * pick({1, 2, 7});
    a.head_dim = a.value_dim = 64, a.scale = 1, a.k_batches = a.batch;
    a.window_left = pick({-1, -1, 0, 700}), a.window_right = pick({-1, 0, 0, 9});
    a.chunk = pick({0, 0, 0, 500});
    a.q_rows = a.max_q = longest_q, a.k_rows = longest_k;
    for (int i = 0; i < a.batch; ++i) {
      q_lengths.push_back(longest_q);
      k_lengths.push_back(pick({0, draw(0, longest_k / 20), draw(0, longest_k), longest_k}));
    }
    a.seqused_k = k_lengths.data();
    if (draw(0, 2) == 0) return;

    // Packed, perhaps with rows before the first sequence, after the last, and a tail of 0 or -1.
    offsets = {pick({0, 0, 5})};
    const int live = draw(0, 1) ? a.batch : draw(0, a.batch), tail = pick({0, -1});
    int end = offsets[0];
    for (int i = 0; i < a.batch; ++i) {
      end += q_lengths[i] = i < live ? pick({0, 1, draw(1, longest_q)}) : 0;
      offsets.push_back(i < live ? end : tail);
    }
    a.q_rows = end + pick({1, 1, 300}), a.cu_seqlens_q = offsets.data();
  }

  Call call() const { return Call(a, {}, device, 0); }

  fa_attention a{};
  Device device{.multiprocessors = pick({8, 132})};
  std::vector<int> q_lengths, k_lengths, offsets;
};

void divisors() {
  const int d = pick({draw(1, 300), draw(1, kMaxLength), 1 << draw(0, 29)});
  for (const int n : {0, d - 1, d, draw(0, 0x7fffffff), 0x7fffffff, 0x7fffffff / d * d - 1}) {
    CHECK(Divisor(d).divide(n) == n / d);
  }
}

// The band against the definition in flash_attn.h, by rows and by columns.
void bands() {
  const int queries = draw(1, 40), keys = draw(0, 40), chunk = pick({0, 0, draw(1, 12)});
  const int left = pick({kMaxLength, draw(0, 20)}), right = pick({kMaxLength, 0, draw(0, 20)});
  Pass p{.batch = 1};
  p.window = {left, right, chunk > 0, draw(0, 3) == 0, Divisor(std::max(chunk, 1))};
  const int missing = pick({0, 0, draw(1, 9)});
  const int used = keys + missing;
  p.queries = {queries}, p.keys = {keys, nullptr, &used}, p.cache.trims = true;
  const Sequence s = find_sequence(p, 0);
  const Band band(p, s);
  const int i0 = draw(0, queries - 1), j0 = draw(0, 40);
  const Range some_queries{i0, i0 + draw(1, 16)}, some_keys{j0, j0 + draw(1, 16)};
  for (int i = 0; i < queries; ++i) {
    const int diagonal = p.window.top_left ? i : i + keys + missing - queries;
    bool lacks_keys = false;
    for (int j = 0; j < keys + 16; ++j) {
      const bool wants = j < keys + missing && diagonal - j <= left && j - diagonal <= right &&
                         (!chunk || (diagonal >= 0 && j / chunk == diagonal / chunk));
      const bool sees = wants && j < keys;
      lacks_keys |= wants && !sees;
      CHECK(band.keys_of(i).holds(j, 1) == sees);
      CHECK(band.queries_of(j).holds(i, 1) == sees);
      if (some_queries.holds(i, 1)) {
        CHECK(!sees || band.keys_of(some_queries).holds(j, 1));
        CHECK(sees || !band.keys_of_all(some_queries).holds(j, 1));
      }
      if (some_keys.holds(j, 1)) {
        CHECK(!sees || band.queries_of(some_keys).holds(i, 1));
        CHECK(sees || !band.queries_of_all(some_keys).holds(i, 1));
      }
    }
    CHECK((i >= s.spoiled) == lacks_keys || diagonal >= keys + missing);
  }
}

// A walk visits each tile that a run and the range share, once and in order. Whatever a mask holds,
// it stays in the range, and its count of steps is true: else the Hopper kernels would hang.
void walks() {
  constexpr int kSize = 32, kBitmaps = 4;
  const bool sound = draw(0, 1);
  const int begin = draw(0, 900);
  const Range range{begin, begin + pick({0, draw(1, 900)})};
  std::vector<int> runs, wanted;
  for (int first = 128 * draw(0, 2); first < 1500; first += 128 * draw(0, 2)) {
    const int end = first + 128 * draw(1, 3);
    runs.insert(runs.end(), {first, end, draw(-1, kBitmaps - 1)});
    for (; first < end; first += kSize) {
      if (range.size() && first + kSize > range.begin && first < range.end) wanted.push_back(first);
    }
  }
  const int run_count = runs.size() / 3;
  int list[] = {0, run_count};
  if (!sound) {
    for (int& x : runs) x = pick({x, x, draw(-200, 2000), INT32_MIN, INT32_MAX});
    for (int& x : list) x = pick({x, x, draw(-3, 30)});
  }
  const BlockMask mask{{list}, {}, runs.data(), nullptr, run_count, kBitmaps};
  simt::run_block(32, [&] {
    TileWalk<kSize> walk(mask, mask.by_query, 0, 0, 0, range);
    const int count = walk.count(mask);
    std::vector<int> visited;
    for (; !walk.done(); walk.advance(mask)) {
      const Step step = walk.step();
      CHECK(step.first + kSize > range.begin && step.first < range.end && step.bitmap < kBitmaps);
      visited.push_back(step.first);
    }
    CHECK(count == int(visited.size()) && (!sound || visited == wanted));
  });
}

// The parts of a range's tiles follow each other, and cover it with no tile to spare.
void tiles() {
  const int begin = draw(0, 500), alignment = pick({1, 2, 16, kWholeTiles}), parts = draw(1, 9);
  const Range range{begin, begin + draw(0, 900)};
  const TileRange all = TileRange::covering<80>(range, alignment);
  const int step = alignment == kWholeTiles ? 80 : alignment;
  CHECK(all.begin == begin / step * step);
  int end = all.begin;
  for (int index = 0; index < parts; ++index) {
    const TileRange part = all.part<80>(index, parts);
    CHECK(part.count >= 0 && part.begin == end);
    end += 80 * part.count;
  }
  CHECK(range.size() ? range.end <= end && end < range.end + 80 : all.count == 0);
}

// Every row of every head lies in exactly one tile, and each part of its keys is visited once.
void check_cover(const Batch& batch, const Schedule& schedule, const Partials& partials,
                 int fixed_parts = 1) {
  ForwardParams params{batch.call().pass};
  const Pass& p = params.pass;
  params.schedule = schedule;
  params.partials = partials;
  params.partials.fixed_parts = Divisor(fixed_parts), params.partials.longest_q = p.queries.rows;
  const int per = schedule.rows_per_position;
  std::map<std::array<int, 4>, int> parts;  // of (batch entry, row, head, part)
  simt::run_block(32, [&] {
    for (int index = 0; index < schedule.count * fixed_parts; ++index) {
      const Work work = find_block_work(params, index);
      if (!work.exists || lane() > 0) continue;
      const Span q = query_span(p, work.sequence);
      CHECK(is_filler(work.sequence, p.batch) || q.length == batch.q_lengths[work.sequence]);
      CHECK(work.head < schedule.heads.value && work.part.index < work.part.count);
      for (int row = work.first; row < min(work.first + schedule.tile.value, q.length * per);
           ++row) {
        const std::array key{q.batch, q.start * per + row, work.head, work.part.index};
        CHECK(parts.emplace(key, work.part.count).second);
      }
    }
  });
  int64_t rows = 0;
  for (const auto& [key, count] : parts) {
    CHECK(parts.contains({key[0], key[1], key[2], (key[3] + 1) % count}));
    rows += key[3] == 0;
  }
  CHECK(rows == (p.queries.offsets ? 1 : p.batch) * p.queries.rows * per * p.kv_heads);
}

Schedule some_schedule(const Batch& batch) {
  const Call call = batch.call();
  const Pass& p = call.pass;
  return call.schedule(p.queries,
                       {pick({18, 64, 128}), p.kv_heads, pick({1, p.group.value}), true});
}

void slots() {
  const Batch batch(pick({3, 40}), pick({3, 70}), 100);
  const bool dense = !batch.call().pass.queries.offsets;
  check_cover(batch, some_schedule(batch), {}, dense ? pick({1, 3}) : 1);
}

// Whatever the offsets hold, each row of both axes lies in one tile of the short or of the long
// sequences' work, and the work ends within the host's bound.
void sorts() {
  const int batch = pick({draw(1, 40), draw(1020, 1030), 2500}), most_short = pick({0, 24});
  std::vector<int> given[2], mended[2];
  std::vector<Rank> ranks[2][2];
  SortParams params{{.batch = batch}, {}, {}, most_short};
  const int rarity = std::max(batch / 10, 1), live = pick({batch, draw(0, batch)});
  for (int i = 0; i < 2; ++i) {
    given[i] = {pick({0, 5})};
    for (int s = 0; s < batch; ++s) {
      given[i].push_back(given[i].back() + (draw(1, rarity) == 1 ? pick({1, 9, 70}) : 0));
    }
    const int rows = given[i].back() + pick({1, 30});
    std::fill(given[i].begin() + live + 1, given[i].end(), pick({0, -1}));
    if (seed % 4 == 0) given[i][draw(0, batch)] = pick({INT32_MIN, 3, INT32_MAX});
    mended[i].resize(batch + 1), ranks[i][0].resize(batch + 3), ranks[i][1].resize(batch + 3);
    (i ? params.pass.keys : params.pass.queries) = {rows, given[i].data()};
    (i ? params.keys : params.queries) = {mended[i].data(), ranks[i][0].data(), ranks[i][1].data()};
  }
  simt::run_block(support::kSortThreads, [&] { support::sort<bf16>(params); });
  const Axis axes[] = {{params.pass.queries.rows, mended[0].data(), nullptr, ranks[0][0].data()},
                       {params.pass.keys.rows, mended[1].data(), nullptr, ranks[1][0].data()}};
  for (int i = 0; i < 2; ++i) {
    std::vector<int> visits(axes[i].rows);
    for (const bool is_short : {false, true}) {
      Axis axis = axes[i];
      axis.ranks = ranks[i][is_short].data();
      const Schedule schedule{.tile = Divisor(16), .rows_per_position = 1, .end = axis.ranks + batch + 2};
      CHECK(is_past_end(schedule, axis.rows / 16 + schedule.end->sequences));
      simt::run_block(32, [&] {
        for (int index = 0; !is_past_end(schedule, index); ++index) {
          const Work work = find_work(schedule, axis, batch, index);
          if (!work.exists || lane() > 0) continue;
          const Span own = room(axis, work.sequence, batch);
          const int both = own.length + room(axes[1 - i], work.sequence, batch).length;
          CHECK(both > 0 && (both <= most_short) == is_short);
          for (int row = work.first; row < min(work.first + 16, own.length); ++row) {
            ++visits[own.start + row];
          }
        }
      });
    }
    CHECK(std::ranges::count(visits, 1) == axes[i].rows);
    CHECK(seed % 4 == 0 || std::equal(&given[i][0], &given[i][live] + 1, &mended[i][0]));
  }
}

// Marks a sequence's rows of the partial results as taken.
void take_partial_rows(std::set<int>& taken, int first, int rows, int capacity) {
  CHECK(first >= 0 && first + rows <= capacity);
  for (int row = first; row < first + rows; ++row) CHECK(taken.insert(row).second);
}

int split_sequences;  // over all seeds

void splits() {
  const bool in_rounds = seed % 12 == 0;
  const Batch batch(in_rounds ? 2 * support::Rounds::kSize + 30 : pick({2, 40}), pick({1, 20}), 30000);
  const Pass p = batch.call().pass;
  std::vector<Split> table(p.batch + 3);
  const Schedule schedule = some_schedule(batch);
  SplitParams params{p,
                     schedule,
                     {.splits = table.data(), .rows = pick({100, 50000})},
                     Divisor(128),
                     max(schedule.tile.value / schedule.rows_per_position, 1),
                     batch.device.multiprocessors,
                     0,
                     2,
                     pick({0, 0, 3})};
  params.schedule.interleaves = draw(0, 1);
  params.schedule.count += pick({10, 200});
  simt::run_block(support::kSplitThreads, [&] { support::split<bf16>(params); });
  CHECK(table.back().first_index <= params.schedule.count);
  if (!in_rounds) check_cover(batch, params.schedule, params.partials);
  for (int i = -1; i <= p.batch; ++i) {
    const Split &split = split_of(params.partials, i), &next = split_of(params.partials, i + 1);
    CHECK(split.sequence == i);
    CHECK(next.first_index - split.first_index == support::Load(params, i).jobs * split.parts);
  }
  std::set<int> taken;
  for (int i = 0; i < p.batch; ++i) {
    const Split& split = split_of(params.partials, i);
    if (split.parts == 1) continue;
    ++split_sequences;
    take_partial_rows(taken, split.first_row, split.parts * batch.q_lengths[i] * p.heads,
                      params.partials.rows);
  }
}

// The decode kernel's shares cover each sequence's tiles in order, and are about equal.
void shares() {
  const bool in_buckets = seed % 25 == 0;
  const Batch batch(in_buckets ? 2 * portable::kMostBuckets + 50 : pick({2, 70}), 3, pick({400, 30000}));
  portable::DecodeParams params{{batch.call().pass}};
  const Pass& p = params.pass;
  const int even = in_buckets ? 7 : pick({0, 2, 33}), hint = pick({3, 3, 1});
  const int fixed = even ? 1 : pick({1, 5}), count = even ? even : fixed * p.batch;
  params.shares = {even, even, std::clamp(even - p.batch + 1, 0, even / 2)};
  params.shares.fit(p.batch);
  params.partials.fixed_parts = Divisor(fixed), params.partials.longest_q = hint;
  std::vector<int> lengths(p.batch), ends(p.batch), parts(p.batch), counts(p.batch);
  std::set<int> taken;
  int total = 0, largest = 0;
  for (int index = 0; index < count; ++index) {
    int own = 0;
    simt::run_block(64, [&] {
      portable::Share<64> share(params, index, lengths.data());
      while (!share.done()) {
        const portable::Reach reach = portable::find_reach(p, share.sequence());
        const Sequence& s = reach.s;
        const auto [part, tiles] = share.take(reach);
        if (threadIdx.x > 0 || part.count == 0) continue;
        CHECK(part.index == parts[s.index]++ && tiles.begin == ends[s.index]);
        ends[s.index] = tiles.end, counts[s.index] = part.count;
        const int length = ceil_div(reach.keys.size(), 64);
        if (s.q.length <= hint) own += max(min(tiles.end, length) - tiles.begin, 0);
        if (part.count == 1) continue;
        ++split_sequences;
        const int rows = s.q.length * p.heads;
        take_partial_rows(taken, part.first_row + part.index * rows, rows,
                          (even ? 2 : 1) * count * hint * p.heads);
      }
    });
    total += own, largest = max(largest, own);
  }
  for (int i = 0; i < p.batch; ++i) CHECK(parts[i] == counts[i] && ends[i] == kMaxLength / 64);
  CHECK(!even || largest <= max((total + 3 * p.batch) / even + 1, portable::kShortShare));
}

}  // namespace

int main(int, char** arguments) {
  struct Property {
    void (*check)();
    int seeds;
  };
  const std::map<std::string, Property> properties{
      {"divisors", {divisors, 20000}}, {"bands", {bands, 3000}}, {"tiles", {tiles, 3000}},
      {"walks", {walks, 500}},         {"slots", {slots, 100}},  {"splits", {splits, 25}},
      {"shares", {shares, 100}}, {"sorts", {sorts, 12}}};
  const Property property = properties.at(arguments[1]);
  for (seed = 0; seed < property.seeds; ++seed) generator.seed(seed), property.check();
  CHECK(split_sequences > 0 || (property.check != splits && property.check != shares));
}
