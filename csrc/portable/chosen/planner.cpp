#include "portable/chosen/planner.h"

#include <algorithm>
#include <cmath>

#include "portable/chosen/params.h"
#include "portable/chosen/tiles.h"
#include "portable/planner.h"
#include "support/chosen/plan.h"
#include "support/plan_backward.h"
#include "support/plan_forward.h"

namespace fa::portable {
namespace {

// The query rows that share their keys.
int64_t sharing_rows(const Call& call) {
  const int64_t group = call.pass.group.value;
  return call.has(kIndices) ? group << call.indices.query_shift : group * call.longest_q;
}

Gathering gathering(const Call& call, const Entry& kernel) {
  const Pass& p = call.pass;
  const bool pads = call.has(kIndices) && call.indices.query_shift == 0;
  const int rows = pads ? ceil_div(p.group.value, kernel.queries) * kernel.queries : p.group.value;
  checked_count(int64_t{rows} * p.queries.rows);
  const bool k_is_v = !call.has(kQv) && call.k_is_v() && p.cache.k_bytes == p.cache.v_bytes;
  return {call.indices, Divisor(rows), k_is_v, kEvictNormal};
}

Schedule tile_order(const Call& call, const Entry& kernel, const Gathering& gathering) {
  const Pass& p = call.pass;
  return call.schedule(p.queries,
                       {kernel.queries, p.kv_heads, gathering.position_rows.value, true});
}

// As in the decode kernel, keys that are read once are evicted first. Rows that end inside a line
// of L2 share it with another head.
uint64_t gathering_policy(const ForwardCall& call) {
  const Pass& p = call.pass;
  const bool read_once = call.longest_q == 1 && (p.head_dim | p.value_dim) % 64 == 0;
  const int64_t keys = int64_t{p.batch} * call.named_keys();
  return read_once && keys <= most_evicted_keys(call) ? kEvictFirst : kEvictNormal;
}

// Every tile visits as many slots, whatever the lengths, so the host can split them evenly.
int count_parts(const ForwardCall& call, const Needs& needs, const Entry& kernel,
                const Gathering& gathering) {
  const Pass& p = call.pass;
  const int steps = ceil_div(call.named_keys(), kernel.keys);
  if (call.splits()) return int(std::min<int64_t>({call.splits(), steps, 128}));
  const int64_t rows = int64_t{call.longest_q} * gathering.position_rows.value;
  const int64_t tiles = ceil_div(rows, kernel.queries) * p.kv_heads * p.batch;
  const int resident = resident_forward_blocks(needs, kernel);
  const int64_t parts = std::min<int64_t>(resident * call.multiprocessors / tiles, 128);
  return int(std::clamp<int64_t>(parts, 1, std::max(steps / kFewestTiles, 1)));
}

// Whether the call beats the dense kernels under a bitmap of its indices, if each key of a row of
// the indices costs what so many rows of those kernels do.
bool costs_less_than_mask(const Call& call, double rows) {
  const Pass& p = call.pass;
  const Indices& indices = call.indices;
  if (p.queries.offsets || p.keys.offsets) return true;
  // For one query. Memory stays linear: a bitmap is no larger than Q, or four times the indices.
  const int heads = p.heads / call.index_heads();
  const double queries = 1 << indices.query_shift;
  if (call.longest_k / 8 > std::max(2.0 * heads * p.head_dim, 16.0 * indices.entries / queries)) {
    return true;
  }
  // They skip each block of the mask in which nothing is named.
  const double named = std::min<double>(call.named_keys(), call.keys_seen());
  const double draws =
      std::ceil(std::min(call.longest_q, kMaskBlock) / queries) * (kMaskBlock >> indices.key_shift);
  const double visited = call.keys_seen() * (1 - std::pow(1 - named / call.keys_seen(), draws));
  // With fewer rows than this they wait for memory.
  const double dense_rows = std::max<double>(int64_t{call.longest_q} * p.group.value, 192);
  return std::ceil(call.longest_q / queries) * named * rows < visited * dense_rows;
}

bool beats_mask(const Call& call, double rows) {
  return call.has(kIndices) && (call.has(kInvariance) || costs_less_than_mask(call, rows));
}

// The backward's cost over the forward's. Atomic additions set the pace. Those in fixed point are
// twice as wide, and follow a first pass.
constexpr double kScatteringCost = 1.5, kFixedPointCost = 3;

// A tile of few rows waits for L2, and one of many for mma.sync, for about the same time. The dense
// masked kernels do 128 rows in that time with wgmma, and 72 without.
double gathering_rows(const Call& call, fa_family rival) {
  return double(ceil_div(sharing_rows(call), kManyRows)) * (rival == FA_HOPPER ? 128 : 72);
}

// The same for a group's rows in a by-keys kernel.
double by_keys_rows(const Call& call, fa_family rival) {
  return call.pass.group.value * (rival == FA_HOPPER ? 2.5 : 1.5);
}

// Whether each query names blocks that have so many keys for each of its rows.
bool has_large_blocks(const Call& call, int keys_per_row) {
  const int keys = 1 << call.indices.key_shift;
  return call.indices.query_shift == 0 && keys >= kByKeysStage &&
         call.pass.group.value <= keys / keys_per_row;
}

// Whether a round of so many queries has lists that repay the loads of their keys, and items that
// repay the inversion.
bool fills_lists(const Call& call, int64_t queries) {
  const Indices& indices = call.indices;
  const int64_t items = queries * indices.entries;  // for one head
  const double list = std::min(double(queries), call.typical_q()) * indices.entries /
                      ceil_div(call.longest_k, 1 << indices.key_shift);
  return list >= 4 && items >= key_blocks(call) && items <= kMaxLength / call.pass.group.value &&
         items * call.pass.kv_heads >= 32 * call.multiprocessors;
}

// How the results of the by-keys kernel are kept within about 2 MB for each SM.
struct Rounds {
  int row_bytes;  // of one result
  int queries, heads;
};

Rounds rounds_of(const ForwardCall& call) {
  const Pass& p = call.pass;
  const int row_bytes = ceil_div(p.value_dim, 64) * 128;
  const int64_t query_bytes = int64_t{row_bytes} * call.indices.entries * p.group.value;
  const int64_t most = (int64_t{call.device.multiprocessors} << 21) / query_bytes;
  if (most == 0) return {};
  const int64_t rows = index_rows(call), rounds = ceil_div(rows, int(most));
  const int queries = int((rows + rounds - 1) / rounds);
  return {row_bytes, queries, int(std::min<int64_t>(most / queries, p.kv_heads))};
}

const Entry& backward_kernel(const BackwardCall& call, const Needs& needs) {
  const int few = call.has(kQv) ? kWideBackwardRows : kFewRows;
  return find_kernel(needs.as(Role::kChosenBackward, sharing_rows(call) <= few ? few : kManyRows));
}

ChosenBackwardParams prepare_backward(const BackwardCall& call, const Entry& kernel,
                                      bool fixed_point, Plan& plan) {
  ChosenBackwardParams params{backward_params(call), gathering(call, kernel),
                              to_tensor(call.attention.qv, 2), to_tensor(call.given.dqv, 2),
                              reserve_key_sums(call, plan, fixed_point)};
  plan_preparation(call, kernel, {false, 1}, params, plan);
  params.schedule = tile_order(call, kernel, params.gathering);
  return params;
}

}  // namespace

bool gathering_pays(const ForwardCall& call, fa_family rival) {
  return beats_mask(call, gathering_rows(call, rival));
}

bool scattering_pays(const BackwardCall& call, fa_family rival) {
  const double cost = call.given.deterministic ? kFixedPointCost : kScatteringCost;
  return beats_mask(call, gathering_rows(call, rival) * cost);
}

// It must say the same in both passes, so it takes the highest cost that either may meet.
bool may_train_under_mask(const Call& call) {
  const Pass& p = call.pass;
  return !call.has(kPages | kFp8Cache | kQv) && std::max(p.head_dim, p.value_dim) <= 256 &&
         !costs_less_than_mask(call, gathering_rows(call, FA_HOPPER) * kFixedPointCost);
}

bool by_keys_forward_pays(const ForwardCall& call, fa_family rival) {
  // A row's result passes through memory twice, where gathering reads each key once from L2. A
  // consumer GPU's memory is far slower beside its L2.
  const int keys_per_row = call.device.shared_bytes_per_block > kSmallSharedBytes ? 4 : 16;
  return has_large_blocks(call, keys_per_row) && fills_lists(call, rounds_of(call).queries) &&
         beats_mask(call, by_keys_rows(call, rival));
}

// dQ still gathers. A row of the dense backward takes 2.5 times as long as one of the forward.
bool by_keys_backward_pays(const BackwardCall& call, fa_family rival) {
  return has_large_blocks(call, 2) && fills_lists(call, index_rows(call)) &&
         beats_mask(call, 0.4 * gathering_rows(call, rival) + 0.6 * by_keys_rows(call, rival));
}

void plan_chosen_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel =
      find_kernel(needs.as(needs.role, sharing_rows(call) <= kFewRows ? kFewRows : kManyRows));
  ChosenForwardParams params{forward_params(call), gathering(call, kernel)};
  params.gathering.policy = gathering_policy(call);
  plan_append(call, params, plan);
  params.schedule = tile_order(call, kernel, params.gathering);
  const int64_t rows = int64_t{p.batch} * call.longest_q * p.heads;
  const int64_t most_parts = kMaxLength / std::max<int64_t>(rows, params.schedule.count);
  const int parts =
      int(std::clamp<int64_t>(most_parts, 1, count_parts(call, needs, kernel, params.gathering)));
  params.partials.fixed_parts = Divisor(parts);
  params.partials.longest_q = call.longest_q;
  if (parts > 1) reserve_partials(call, 0, parts * rows, params, plan);
  plan.add_main({kernel, params.schedule.count * parts, params});
  plan_merge(call, p.batch, params, plan);
}

void plan_by_keys_forward(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel = find_kernel(needs);
  const Entry& join = find_kernel(needs.as(Role::kJoinBlocks));
  const Rounds rounds = rounds_of(call);
  ByKeysParams params{forward_params(call), call.indices};
  plan_append(call, params, plan);
  params.choosers = plan_inversion_in_rounds(call, rounds.queries, plan);
  const int64_t rows = int64_t{rounds.heads} * params.choosers.capacity * p.group.value;
  BlockResults& results = params.results;
  results.row_bytes = rounds.row_bytes;
  results.out = plan.arena.take<char>(rows * rounds.row_bytes);
  results.weights = plan.arena.take<Weight>(rows);

  const auto launch = [&](const Entry& entry, int blocks) {
    params.head_blocks = Divisor(blocks);
    return Launch(entry, blocks * results.heads, params);
  };
  const int resident = resident_blocks(needs, kernel) * call.multiprocessors;
  const int join_rows = rounds.queries * ceil_div(p.group.value, 16) * 16;
  for (results.first_head = 0; results.first_head < p.kv_heads;
       results.first_head += rounds.heads) {
    results.heads = std::min(rounds.heads, p.kv_heads - results.first_head);
    for (results.round = 0; results.round < params.choosers.rounds; ++results.round) {
      plan.add_main(launch(kernel, std::max(resident / results.heads, 1)));
      plan.launches.push_back(launch(join, ceil_div(join_rows, join.queries)));
    }
  }
}

void plan_chosen_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Entry& kernel = backward_kernel(call, needs);
  const bool deterministic = call.given.deterministic;
  ChosenBackwardParams params = prepare_backward(call, kernel, deterministic, plan);
  const auto launch = [&](Scatter scatter) {
    params.scatter = scatter;
    plan.add_main({kernel, params.schedule.count, params});
  };
  if (deterministic) launch(Scatter::kMeasure);
  launch(deterministic ? Scatter::kFixedPoint : Scatter::kFloats);
  plan_key_conversion(call, params.sums, plan);
}

void plan_by_keys_backward(const BackwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& keys = find_kernel(needs);
  const Entry& queries = backward_kernel(call, needs);
  const bool deterministic = call.given.deterministic;
  ChosenBackwardParams params = prepare_backward(call, queries, false, plan);
  const Choosers choosers = deterministic
                                ? plan_inversion(call, plan)
                                : plan_inversion_in_rounds(call, int(index_rows(call)), plan);
  // One wave of blocks in all, since each share begins and ends in the middle of a list. Whole
  // lists are uneven, and need more.
  const int parts = (1 << call.indices.key_shift) / keys.keys;
  const int blocks = resident_blocks(needs, keys) * call.multiprocessors;
  const int waves = deterministic || blocks < 8 * parts * p.kv_heads ? 8 : 1;
  const int shares = std::max(waves * blocks / parts / p.kv_heads, 1);
  plan.add_main(
      {keys, checked_count(int64_t{shares} * parts * p.kv_heads),
       ByKeysBackwardParams{params, choosers, params.sums, Divisor(shares), deterministic}});
  params.scatter = Scatter::kNone;
  plan.launches.push_back({queries, params.schedule.count, params});
  plan_key_conversion(call, params.sums, plan);
}

}  // namespace fa::portable
