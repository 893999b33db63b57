#include "host/forward.h"

#include <algorithm>

#include "host/validate.h"

namespace fa {

ForwardParams forward_params(const ForwardCall& call) {
  ForwardParams params{};
  params.problem = call.problem;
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

void plan_append(const ForwardCall& call, ForwardParams& params, Plan& plan) {
  if (!call.given.append) return;
  const fa_append& given = *call.given.append;
  const Problem& p = call.problem;
  const int bytes = element_bytes(call.attention.element);
  AppendParams append{};
  append.problem = p;
  append.keys = call.schedule(p.cache.appended, {.rows = 1, .heads = 1});
  append.k = to_tensor(given.k, bytes);
  append.v = to_tensor(given.v, bytes);
  if (given.rotary_cos) {
    append.rotary = {.cos = given.rotary_cos,
                     .sin = given.rotary_sin,
                     .bf16 = given.rotary_element == FA_BF16,
                     .interleaved = given.rotary_interleaved != 0,
                     .moves_queries = given.rotary_moves_queries != 0,
                     .rows = int(std::min<int64_t>(given.rotary_rows, kMaxLength)),
                     .dim = int(given.rotary_dim),
                     .positions = given.rotary_positions};
    append.queries = call.schedule(p.queries, {.rows = 1, .heads = 1});
    const int64_t head = p.head_dim * bytes, row = p.heads * head, entry = p.queries.rows * row;
    char* copy = plan.arena.take<char>(p.queries.offsets ? entry : p.batch * entry);
    params.problem.q = append.rotated_q = {copy, entry, row, head};
  }
  plan.launches.push_back({&support_kernel(Role::kAppend, call.needs.element),
                           append.keys.count + append.queries.count, append});
}

bool decodes(const ForwardCall& call, int most_rows) {
  return call.longest_q * call.problem.group.value <= most_rows &&
         call.longest_k > call.longest_q && call.attention.dropout == 0 &&
         call.attention.element != FA_E4M3;
}

void reserve_partials(const ForwardCall& call, int64_t automatic, ForwardParams& params,
                      Plan& plan) {
  const Problem& p = call.problem;
  const int64_t wanted = call.given.splits > 0 ? call.given.splits : automatic;
  Partials& partials = params.partials;
  // The merge kernel visits every row, and so cannot spare the unused ones.
  partials.splits = p.queries.used ? 1 : int(std::clamp<int64_t>(wanted, 1, kMaxSplits));
  if (partials.splits == 1) return;
  partials.rows =
      checked_count(int64_t{p.queries.offsets ? 1 : p.batch} * p.heads * p.queries.rows);
  partials.out = plan.arena.take<float>(partials.splits * partials.rows * p.value_dim);
  partials.lse = plan.arena.take<float>(partials.splits * partials.rows);
  partials.counts = plan.arena.take<int>(partials.rows);
}

int64_t splits_for_tiles(const ForwardCall& call, const Entry& kernel, int fold) {
  const Problem& p = call.problem;
  if (call.longest_k / 4 < call.longest_q) return 1;
  const int64_t tiles =
      int64_t{p.batch} * (p.heads / fold) * ceil_div(call.longest_q * fold, kernel.queries);
  return std::min<int64_t>(call.device.multiprocessors / tiles, call.longest_k / (4 * kernel.keys));
}

void plan_merge(const ForwardCall& call, const ForwardParams& params, Plan& plan) {
  if (params.partials.splits == 1) return;
  const fa_element element = call.needs.element;
  const Entry& merge = support_kernel(Role::kMerge, element == FA_E4M3 ? FA_BF16 : element);
  plan.launches.push_back({&merge, int(ceil_div(params.partials.rows, merge.queries)), params});
}

}  // namespace fa
