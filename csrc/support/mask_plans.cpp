#include "support/mask_plans.h"

#include <algorithm>

#include "plan/masks.h"
#include "support/mark_params.h"

namespace fa {
namespace {

Extents extents(int batch, int heads, int queries, int keys) {
  const int64_t planes = checked_count(int64_t{batch} * heads);
  return {Divisor(heads), Divisor(queries), Divisor(keys),
          checked_count(planes * checked_count(int64_t{queries} * keys))};
}

void plan_marks(const MarkParams& params, Plan& plan) {
  const Entry& kernel = support_kernel(Role::kMarkIndices);
  plan.launches.push_back({kernel, ceil_div(params.tasks.count, kernel.queries), params});
}

int query_blocks(const Call& call) {
  return ceil_div(call.pass.queries.rows, 1 << call.indices.query_shift);
}

Indices plan_copy(const Call& call, Mark mark, Plan& plan) {
  const Indices& given = call.indices;
  const int blocks = given.block_stride ? query_blocks(call) : 1;
  const int batch = given.batch_stride && !call.pass.queries.offsets ? call.pass.batch : 1;
  const Extents rows = extents(batch, call.index_heads(), blocks, 1);
  int* const copy = plan.arena.take<int>(int64_t{rows.count} * given.entries);
  plan_marks({{call.pass, {}, given}, mark, rows, copy}, plan);
  const int64_t row = given.entries * int64_t{sizeof *copy}, head = row * blocks;
  Indices copied = given;
  copied.data = reinterpret_cast<char*>(copy), copied.element = FA_INT32;
  if (given.block_stride) copied.block_stride = row;
  if (given.head_stride) copied.head_stride = head;
  copied.batch_stride = batch > 1 ? head * call.index_heads() : 0;
  return copied;
}

}  // namespace

Masks plan_block_mask(const Call& call, bool by_key, Plan& plan) {
  const Pass& p = call.pass;
  MaskParams params{p, call.masks.bias, call.indices};
  BiasShape shape(params.mask, p);
  if (call.has(kIndices)) {
    shape.heads = call.index_heads();
    shape.queries = p.queries.rows, shape.keys = p.cache.capacity;
  }
  // A left pad moves each sequence's columns.
  if (call.has(kIndices | kLeftPad)) shape.batch = p.batch;
  const int rows = ceil_div(shape.queries, kMaskBlock), columns = ceil_div(shape.keys, kMaskBlock);
  const int64_t planes = int64_t{shape.batch} * shape.heads;
  params.shared = shape.batch < p.batch;
  params.blocks = extents(shape.batch, shape.heads, rows, columns);
  params.members = shape.heads > 1 ? p.heads / shape.heads : 1;

  const int count = checked_count(int64_t{params.blocks.count} * (1 + by_key));
  params.table = plan.arena.take<int>(params.blocks.count);
  params.runs = plan.arena.take<int>(int64_t{3} * count);
  params.bitmaps = plan.arena.take<uint32_t>(int64_t{count} * kMaskBlock * kRowWords);
  const auto lists = [&](int*& data, int each) {
    const int64_t head = 2 * each, sequence = head * shape.heads * params.members;
    data = plan.arena.take<int>(shape.batch * sequence);
    return BlockLists{data, shape.batch > 1 ? sequence : 0, shape.heads > 1 ? head : 0,
                      each > 1 ? 2 : 0};
  };
  Masks masks{};
  masks.blocks = {lists(params.by_query, rows),
                  by_key ? lists(params.by_key, columns) : BlockLists{},
                  params.runs,
                  params.bitmaps,
                  count,
                  count};
  if (shape.heads <= p.kv_heads) masks.folded_heads = foldable_heads(p);

  const Entry& pack = support_kernel(Role::kPackMask);
  if (call.has(kIndices)) {
    const int each = support_kernel(Role::kMarkIndices).queries;
    const int queries = ceil_div(shape.queries, each) * each;
    plan_marks({params, Mark::kKeys, extents(shape.batch, shape.heads, queries, 1)}, plan);
  }
  const int packed_together = call.has(kIndices) ? pack.threads / 32 : 1;
  plan.launches.push_back({pack, ceil_div(params.blocks.count, packed_together), params});
  const Entry& list = support_kernel(Role::kListRuns);
  plan.launches.push_back(
      {list, int(ceil_div(planes * (rows + by_key * columns), list.queries)), params});
  return masks;
}

Indices plan_distinct_indices(const Call& call, Plan& plan) {
  return plan_copy(call, Mark::kRepeats, plan);
}

Indices plan_ordered_indices(const Call& call, Plan& plan) {
  return plan_copy(call, Mark::kOrder, plan);
}

void plan_page_check(const Call& call, Plan& plan) {
  const Pass& p = call.pass;
  MarkParams params{{p, call.masks.bias, call.indices}, Mark::kLostPages};
  if (call.has(kIndices)) {
    params.members = p.heads / call.index_heads();
    params.tasks = extents(p.queries.offsets ? 1 : p.batch, call.index_heads(), query_blocks(call),
                           ceil_div(call.indices.entries, kPageCheckEntries));
  } else {
    const int pages = ceil_div(p.cache.capacity, p.cache.page_size.value);
    params.members = params.mask.head_stride ? 1 : p.heads;
    params.tasks = extents(p.batch, 1, ceil_div(p.queries.rows, kPageCheckQueries),
                           ceil_div(pages, kPageCheckEntries));
  }
  plan_marks(params, plan);
}

Masks plan_aligned_bias(const Call& call, Plan& plan) {
  Masks masks = call.masks;
  const Bias from = masks.bias;
  if (has_aligned_rows(from)) return masks;
  const BiasShape shape(from, call.pass);
  const int size = element_bytes(from.element), vectors = ceil_div(shape.keys, 16 / size);
  const int64_t row = int64_t{16} * vectors, head = row * shape.queries;
  masks.bias = {plan.arena.take<char>(shape.rows() * row),
                from.element,
                from.batch_stride ? head * shape.heads : 0,
                from.head_stride ? head : 0,
                from.query_stride ? row : 0,
                size};
  const AlignParams params{from, masks.bias.data,
                           extents(shape.batch, shape.heads, shape.queries, vectors), shape.keys};
  const Entry& kernel = support_kernel(Role::kAlignBias);
  plan.launches.push_back({kernel, ceil_div(params.vectors.count, kernel.threads), params});
  return masks;
}

void plan_bias_gradient(const BackwardCall& call, const BackwardParams& params, Plan& plan) {
  const Bias& dbias = params.dbias;
  if (!dbias.data) return;
  const Pass& p = call.pass;
  const Entry& kernel = find_kernel({.family = FA_PORTABLE,
                                     .role = Role::kBiasGradient,
                                     .element = call.element(),
                                     .shared_bytes = kSmallSharedBytes});
  const auto tiles = [&](bool owned) {
    const auto along = [&](int64_t stride, int all) { return (stride != 0) == owned ? all : 1; };
    return extents(along(dbias.batch_stride, p.batch), along(dbias.head_stride, p.heads),
                   along(dbias.query_stride, ceil_div(p.queries.rows, kernel.queries)),
                   along(dbias.key_stride, ceil_div(p.keys.rows, kernel.keys)));
  };
  BiasGradientParams all{params, tiles(true), tiles(false)};
  // An SM holds three blocks. A few tiles divide one wave evenly; more get several waves, so that
  // the last matters little. A part must repay its trip through memory.
  constexpr int kFewestSummed = 8;
  const int wave = 3 * call.multiprocessors, waves = all.owned.count <= wave / 8 ? 1 : 4;
  const int most = std::min(waves * wave / all.owned.count, all.summed.count / kFewestSummed);
  all.each = ceil_div(all.summed.count, std::max(most, 1));
  all.parts = ceil_div(all.summed.count, all.each);
  const int blocks = all.owned.count * all.parts;
  if (all.parts > 1) {
    all.partial_tiles = plan.arena.take<float>(int64_t{blocks} * kernel.queries * kernel.keys);
  }
  plan.launches.push_back({kernel, blocks, all});
  all.adds_parts = true;
  if (all.parts > 1) plan.launches.push_back({kernel, all.owned.count, all});
}

}  // namespace fa
