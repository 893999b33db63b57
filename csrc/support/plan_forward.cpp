#include "support/plan_forward.h"

#include <algorithm>
#include <bit>

#include "support/params.h"

namespace fa {
namespace {

constexpr int kMostParts = 128;
constexpr int kLongestDraft = 64, kFewKeys = 1024;

// Splitting pays only for what fills the GPU a few times, so the partial results need no more.
int64_t most_partial_rows(const ForwardCall& call) { return 3 * 128 * call.multiprocessors; }

int64_t output_rows(const ForwardCall& call) {
  const Pass& p = call.pass;
  const int64_t positions = int64_t{p.batch} * call.longest_q;
  return p.heads * (p.queries.offsets ? std::min<int64_t>(positions, p.queries.rows) : positions);
}

// The queries for which widening a key once, ahead, costs less than it does in each of their tiles.
int fewest_readers(const ForwardCall& call, const Entry& kernel) {
  return ceil_div(std::max(5 * kernel.queries, 512), call.pass.group.value);
}

}  // namespace

ForwardParams forward_params(const ForwardCall& call) {
  ForwardParams params{};
  params.pass = call.pass;
  // Dropout draws for pairs of keys.
  params.key_alignment = call.has(kInvariance) ? kWholeTiles : call.has(kDropout) ? 2 : 1;
  params.key_policy = kEvictNormal;
  params.masks = call.masks;
  params.qv = to_tensor(call.attention.qv, 2);
  params.fp8_cache = call.given.fp8_cache;
  params.sinks = call.given.sinks;
  params.blind_lse = float(call.given.blind_lse);
  if (const fa_descale* given = call.given.descale) {
    const auto descale = [&](int i) {
      return Descale{given[i].data, given[i].batch_stride, given[i].head_stride};
    };
    params.q_descale = descale(0);
    params.k_descale = descale(1);
    params.v_descale = descale(2);
  }
  return params;
}

// It must not start early: the attention kernel reads its inputs without waiting for it.
void plan_zero_counter(int* counter, Plan& plan) {
  plan.launches.emplace_back(support_kernel(Role::kZeroCounter), 1, counter).pdl = false;
}

NewRows new_rows(const ForwardCall& call) {
  const fa_append& given = *call.given.append;
  const int bytes = element_bytes(call.attention.element);
  NewRows rows{to_tensor(given.k, bytes), to_tensor(given.v, bytes)};
  if (!given.rotary_cos) return rows;
  rows.rotary = {.cos = given.rotary_cos,
                 .sin = given.rotary_sin,
                 .element = fa_element(given.rotary_element),
                 .interleaved = given.rotary_interleaved != 0,
                 .moves_queries = !given.rotary_one_position,
                 .rows = int(std::min<int64_t>(given.rotary_rows, kMaxLength)),
                 .dim = int(given.rotary_dim),
                 .positions = given.rotary_positions};
  return rows;
}

void plan_append(const ForwardCall& call, ForwardParams& params, Plan& plan) {
  if (!call.given.append) return;
  const Pass& p = call.pass;
  const int bytes = element_bytes(call.attention.element);
  AppendParams append{};
  append.pass = p;
  append.new_rows = new_rows(call);
  append.fp8_cache = params.fp8_cache;
  append.k_descale = params.k_descale;
  append.v_descale = params.v_descale;
  if (p.cache.appended.rows > 0) {
    append.keys = call.schedule(p.cache.appended, {.rows = 1, .heads = 1});
  }
  if (append.new_rows.rotary.cos) {
    append.queries = call.schedule(p.queries, {.rows = 1, .heads = 1});
    const int64_t head = p.head_dim * bytes, row = p.heads * head, entry = p.queries.rows * row;
    char* copy = plan.arena.take<char>(p.queries.offsets ? entry : p.batch * entry);
    params.pass.q = append.rotated_q = {copy, entry, row, head};
  }
  plan.launches.push_back({support_kernel(Role::kAppend, call.element()),
                           append.keys.count + append.queries.count, append});
}

bool widens_ahead(const ForwardCall& call, const Entry& kernel) {
  const Window& window = call.pass.window;
  const int64_t width = int64_t{window.left} + window.right + 1;
  const int chunk = window.chunked ? window.chunk.value : kMaxLength;
  return call.has(kFp8Cache) &&
         std::min<int64_t>({call.longest_q, width, chunk}) >= fewest_readers(call, kernel);
}

void plan_widening(const ForwardCall& call, const Entry& reader, fa_element element,
                   ForwardParams& params, Plan& plan) {
  constexpr int kMostKeysPerQuery = 64, kBytesPerSm = 2 << 20;
  if (!widens_ahead(call, reader)) return;
  const Pass& p = call.pass;
  const int fewest = fewest_readers(call, reader);
  const int64_t batches = p.queries.offsets ? 1 : p.batch, queries = batches * p.queries.rows;
  const int64_t key_bytes = int64_t{2} * p.kv_heads * (p.head_dim + p.value_dim);
  const int64_t affordable =
      int64_t{kBytesPerSm} * call.device.multiprocessors / key_bytes / queries;
  const int shortest = p.queries.offsets || p.queries.used ? fewest : p.queries.rows;
  const int useful = std::min(ceil_div(call.visible_keys(), shortest), kMostKeysPerQuery);
  const int each = int(std::max<int64_t>(std::min<int64_t>(affordable, useful), 1));
  const auto reserve = [&](int width) {
    const int64_t row = 2 * width, head = row * each * p.queries.rows, entry = head * p.kv_heads;
    return Tensor{plan.arena.take<char>(batches * entry), entry, row, head};
  };
  params.widened = {reserve(p.head_dim), reserve(p.value_dim), each, fewest};

  const Entry& kernel = support_kernel(Role::kWiden, element);
  ForwardParams ahead = params;
  ahead.schedule = call.schedule(p.queries, {kernel.queries, p.kv_heads, each});
  ahead.schedule.tail_tiles = kMaxLength;  // all heads of a tile together, as they lie in memory
  plan.launches.push_back({kernel, ahead.schedule.count, ahead});
}

int64_t most_evicted_keys(const ForwardCall& call) {
  const Pass& p = call.pass;
  const int64_t values = int64_t{p.kv_heads} * (p.head_dim + p.value_dim);
  return int64_t{6} * call.device.l2_bytes / (values * call.key_bytes());
}

uint64_t streaming_policy(const ForwardCall& call) {
  const int64_t keys = int64_t{call.pass.batch} * call.visible_keys();
  return keys <= most_evicted_keys(call) ? kEvictFirst : kEvictNormal;
}

void reserve_partials(const ForwardCall& call, int splits, int64_t rows, ForwardParams& params,
                      Plan& plan) {
  Partials& partials = params.partials;
  partials.rows = checked_count(rows);
  partials.splits = plan.arena.take<Split>(splits + 3);
  partials.out = plan.arena.take<float>(rows * call.pass.value_dim);
  partials.weights = plan.arena.take<Weight>(rows);
}

bool may_split(const ForwardCall& call) {
  const Pass& p = call.pass;
  // Splits go by the band, which says little of a block mask's work.
  if (call.has(kBlockMask)) return false;
  if (call.splits() > 0) return call.splits() > 1;
  if (call.visible_keys() < 1024 || p.window.left < 1024) return false;
  // A packed batch may mix prefill and decode, unless its queries are its own keys.
  if (p.queries.offsets) {
    return p.cache.page_table || p.keys.used || !p.keys.offsets ||
           p.keys.rows / 2 >= p.queries.rows;
  }
  if (call.longest_k / 4 < call.longest_q) return false;
  const bool ragged = p.batch > 1 && (p.keys.used || p.keys.offsets);
  // Among many drafts, one sequence may have more keys than a block's share of all the others.
  const int64_t units = int64_t{p.batch} * p.kv_heads;
  const bool may_stand_out = call.visible_keys() / kFewKeys > units / call.multiprocessors;
  if (ragged && call.longest_q <= kLongestDraft && may_stand_out) return true;
  return output_rows(call) <= most_partial_rows(call) / (ragged ? 1 : 4);
}

void plan_splits(const ForwardCall& call, const Entry& kernel, int blocks, ForwardParams& params,
                 Plan& plan) {
  const int64_t whole = params.schedule.count;
  const int64_t parts =
      std::min<int64_t>({call.splits() ? call.splits() : kMostParts, kMostParts,
                         ceil_div(call.visible_keys(), kernel.keys),
                         std::max<int64_t>(kMaxLength / std::max(whole, output_rows(call)), 1)});
  const int forced = call.splits() ? int(parts) : 0;
  const int64_t rows = parts * output_rows(call);
  reserve_partials(call, call.pass.batch, forced ? rows : std::min(rows, most_partial_rows(call)),
                   params, plan);
  // Queries that are mostly far fewer than the longest suggest decodes beside a prefill.
  const Axis& queries = call.pass.queries;
  params.schedule.interleaves =
      queries.offsets && queries.rows / call.pass.batch < call.longest_q / 4;
  params.schedule.count =
      checked_count(forced ? whole * parts : std::min(whole * parts, whole + 8 * blocks));
  // One more block on each SM prefetches what L2 will keep, if the GPU has the instruction.
  const Pass& p = call.pass;
  const Entry& split = support_kernel(Role::kSplit);
  const int64_t heads = int64_t{p.batch} * p.kv_heads;
  const int most = call.device.l2_bytes / 5 / (call.key_bytes() * (p.head_dim + p.value_dim));
  const int threads = call.device.sm < 90 || call.has(kUnalignedCache)
                          ? 0
                          : std::min((call.multiprocessors - 1) * split.threads, most);
  const int keys = int(std::min<int64_t>(threads / heads, call.visible_keys()));
  const int positions = std::max(params.schedule.tile.value / params.schedule.rows_per_position, 1);
  plan.launches.push_back({split, 1 + int(ceil_div(keys * heads, split.threads)),
                           SplitParams{p, params.schedule, params.partials, Divisor(kernel.keys),
                                       positions, blocks, keys, call.key_bytes(), forced}});
}

bool fix_parts(const ForwardCall& call, const Entry& kernel, int most, ForwardParams& params,
               Plan& plan) {
  constexpr int kMostFixedTiles = 12;
  if (call.splits() || call.pass.queries.offsets) return false;
  const int tiles = ceil_div(call.visible_keys(), kernel.keys);
  const int parts = std::min({most, tiles / kFewestTiles, kMostParts});
  if (parts < 2 || tiles > parts * kMostFixedTiles) return false;
  params.partials.fixed_parts = Divisor(parts);
  params.partials.longest_q = call.longest_q;
  reserve_partials(call, 0, parts * output_rows(call), params, plan);
  return true;
}

void plan_merge(const ForwardCall& call, int splits, ForwardParams params, Plan& plan) {
  if (!params.partials.splits) return;
  const Pass& p = call.pass;
  const Entry& merge = support_kernel(Role::kMerge, kElements[call.attention.element].output);
  // A warp takes 128 columns of eight parts at once. Most sequences of a large batch are whole, and
  // their blocks end at once; but a second wave of those would still cost two microseconds.
  const int fixed = params.partials.fixed_parts.value, parts = fixed > 1 ? fixed : kMostParts;
  const int64_t pieces = ceil_div(std::bit_ceil(unsigned(p.value_dim * parts)), 128 * 8);
  const int64_t wanted = ceil_div(pieces * call.longest_q * p.heads, merge.queries);
  const int one_wave = 6 * call.device.multiprocessors / splits;
  const int blocks = int(std::min<int64_t>(wanted, std::max(one_wave, 4)));
  params.schedule.count = blocks;
  params.schedule.heads = Divisor(splits);
  plan.launches.push_back({merge, checked_count(int64_t{blocks} * splits), params});
}

}  // namespace fa
