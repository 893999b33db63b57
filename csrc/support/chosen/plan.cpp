#include "support/chosen/plan.h"

#include <algorithm>

namespace fa {
namespace {

// With the axes of K.
Tensor reserve_zeros(const Pass& p, int64_t head_bytes, Plan& plan) {
  const int64_t row = p.kv_heads * head_bytes, entry = p.keys.rows * row;
  const int64_t bytes = p.keys.offsets ? entry : p.batch * entry;
  const Tensor tensor{plan.arena.take<char>(bytes), entry, row, head_bytes};
  plan.zeroed.emplace_back(tensor.data, bytes);
  return tensor;
}

Choosers invert(const Call& call, int round_rows, int chunk_rows, int chunks, Plan& plan) {
  const Indices& indices = call.indices;
  Choosers choosers{.heads = call.index_heads(),
                    .rounds = int(ceil_div(index_rows(call), round_rows)),
                    .round_rows = Divisor(round_rows),
                    .lists = checked_count(key_blocks(call)),
                    .chunks = chunks,
                    .capacity = checked_count(int64_t{round_rows} * indices.entries),
                    .key_shift = indices.key_shift};
  const int regions = checked_count(int64_t{choosers.heads} * choosers.rounds);
  const int lists = checked_count(int64_t{regions} * choosers.lists);
  const int64_t counters = regions + int64_t{lists} * (chunks + 1);
  choosers.counters = plan.arena.take<int>(counters);
  choosers.items = plan.arena.take<Chooser>(int64_t{regions} * choosers.capacity);
  plan.zeroed.emplace_back(choosers.counters, counters * sizeof(int));

  const Entry& kernel = support_kernel(Role::kInvertIndices);
  const Schedule order =
      call.memory_order(call.pass.queries, chunk_rows << indices.query_shift, choosers.heads);
  using enum InversionStep;
  for (const InversionStep step : {kCount, kPlace, kFill}) {
    plan.launches.push_back({kernel, ceil_div(step == kPlace ? lists : order.count, kernel.queries),
                             InversionParams{call.pass, order, indices, choosers, step}});
  }
  return choosers;
}

}  // namespace

KeySums reserve_key_sums(const BackwardCall& call, Plan& plan, bool fixed_point) {
  const Pass& p = call.pass;
  KeySums sums{reserve_zeros(p, (p.head_dim + p.value_dim) * (fixed_point ? 8 : 4), plan)};
  if (fixed_point) sums.largest = reserve_zeros(p, 2 * sizeof(int), plan);
  return sums;
}

void plan_key_conversion(const BackwardCall& call, const KeySums& sums, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel = support_kernel(Role::kConvertKeySums, call.element());
  const Schedule order = call.memory_order(p.keys, kernel.queries, p.kv_heads);
  plan.launches.push_back({kernel, order.count,
                           KeyConversionParams{p, order, sums, to_tensor(call.given.dk, 2),
                                               to_tensor(call.given.dv, 2)}});
}

int64_t index_rows(const Call& call) {
  const Axis& axis = call.pass.queries;
  return axis.offsets ? axis.rows : call.slots(axis, 1 << call.indices.query_shift);
}

int64_t key_blocks(const Call& call) {
  const Pass& p = call.pass;
  const Axis axis = p.cache.page_table ? Axis{p.cache.capacity} : p.keys;
  return call.slots(axis, 1 << call.indices.key_shift);
}

Choosers plan_inversion(const Call& call, Plan& plan) {
  // A chunk's rows wait for each other, so it has only as many as keep the counters within the size
  // of the items: four to an entry.
  const int rows = checked_count(index_rows(call));
  const int sequences = call.pass.queries.offsets ? 1 : call.pass.batch;  // one may have all rows
  const int blocks = rows / sequences;
  const int64_t lists = key_blocks(call) / sequences;
  const int chunk_rows = int(std::min<int64_t>(lists / 4 / call.indices.entries + 1, blocks));
  return invert(call, rows, chunk_rows, ceil_div(blocks, chunk_rows), plan);
}

Choosers plan_inversion_in_rounds(const Call& call, int round_rows, Plan& plan) {
  return invert(call, round_rows, 1, 1, plan);
}

}  // namespace fa
