#include "portable/planner.h"

#include <algorithm>

#include "portable/decode/params.h"
#include "support/plan_forward.h"

namespace fa::portable {
namespace {

// The decode kernel appends a few rows itself, unless one sequence might read another's.
bool appends_in_decode(const ForwardCall& call) {
  const Pass& p = call.pass;
  const bool may_share_rows =
      p.cache.page_table || p.cache.batch_index || !p.k.batch_stride || !p.v.batch_stride;
  return call.given.append && !call.has(kFp8Cache | kUnalignedCache) &&
         p.cache.appended.rows <= 16 && !p.cache.appended.offsets && !p.queries.offsets &&
         !p.queries.used && (p.batch == 1 || !may_share_rows);
}

// Whether each row of K and V fills whole units of so many bytes, or leaves the rest to the next
// row.
bool rows_fill(const ForwardCall& call, int unit) {
  const auto fills = [&](const Tensor& x, int width) {
    const int bytes = width * call.key_bytes();
    return x.row_stride == bytes || (bytes | x.row_stride) % unit == 0;
  };
  return fills(call.pass.k, call.pass.head_dim) && fills(call.pass.v, call.pass.value_dim);
}

// The plain kernels prefetch whole lines, unless their own size ends inside one. If rows do not
// fill those, that would read up to twice as much.
const Entry& decode_kernel(const ForwardCall& call, const Needs& needs) {
  const Role general = call.has(kFp8Cache) ? Role::kGeneralFp8Decode : Role::kGeneralDecode;
  const bool overreads = needs.size * call.key_bytes() % 128 == 0 && !rows_fill(call, 128);
  const Entry* kernel = overreads ? try_kernel(needs.as(general)) : nullptr;
  return kernel ? *kernel : find_kernel(needs);
}

// Whether one block on each SM saturates memory; more streams are then a little slower. A warp's
// step takes about as long however few bytes it loads, and a block for wide heads has half as many
// warps.
bool one_block_saturates(const ForwardCall& call, const Entry& kernel) {
  const Pass& p = call.pass;
  const int key_bytes = std::min((p.head_dim + p.value_dim) * call.key_bytes(), 512);
  return key_bytes * kernel.keys > 24 * 1024 && call.longest_q * p.group.value <= kernel.queries;
}

// The most of K and V that a sequence reads for one KV head.
int64_t visible_bytes(const ForwardCall& call) {
  return int64_t{call.key_bytes()} * call.visible_keys() *
         (call.pass.head_dim + call.pass.value_dim);
}

struct Division {
  Shares shares;
  int fixed_parts;
};

// `units` blocks work on each share.
Division divide_keys(const ForwardCall& call, const Needs& needs, const Entry& kernel, int units) {
  const Pass& p = call.pass;
  const int most = std::min(ceil_div(call.visible_keys(), 2 * kernel.keys), 128);  // for a sequence
  const auto fixed = [&](int64_t parts) {
    return Division{{}, int(std::clamp<int64_t>(parts, 1, most))};
  };
  if (p.batch > kMostSharedSequences) return fixed(1);
  if (call.splits()) return fixed(call.splits());
  const int room = std::min(resident_blocks(needs, kernel), 2) * call.multiprocessors;
  const int resident = room / units;
  const int enough =
      std::max((one_block_saturates(call, kernel) ? call.multiprocessors : room) / units, 1);
  if (most <= 2 || resident <= 1) return fixed(1);
  const int64_t bytes = visible_bytes(call);
  // A cache without lengths grows by concatenation, and so runs eagerly. While it is short, a
  // workspace and a merge cost the host more than they save the GPU.
  const bool eager = !p.keys.used && !p.cache.page_table;
  if (eager && bytes <= 512 * 1024 && call.visible_keys() <= 1024) return fixed(1);
  if (p.batch == 1) return fixed(enough);
  // Short caches and windows cannot be far out of balance, and enough of them need no merge.
  if (bytes <= 512 * 1024 && 3 * p.batch >= enough) return fixed(1);
  if (bytes <= 1024 * 1024 && p.batch <= resident) return fixed(enough / p.batch);
  // A share that goes on to a second sequence stalls, unless another block on its SM hides that.
  // Equal sequences avoid it if the number of shares is a multiple of theirs.
  const auto aligned = [&](int shares) {
    const int multiple = shares / p.batch * p.batch;
    return 10 * multiple >= 9 * shares ? multiple : 0;
  };
  const int even = aligned(enough)     ? aligned(enough)
                   : aligned(resident) ? aligned(resident)
                                       : resident;
  const int whole = std::clamp(resident - p.batch + 1, 0, enough);
  return {{std::max(even, whole ? whole + p.batch - 1 : 0), even, whole}, 1};
}

// For each KV head.
bool has_rows_up_to(const ForwardCall& call, int rows) {
  return call.longest_q * call.pass.group.value <= rows && call.longest_k > call.longest_q;
}

}  // namespace

// A tile of 16 rows reads K and V once, and a Hopper tile serves up to 64 with that. But it takes
// ten microseconds longer to start, and widens FP8 more slowly, so there a second tile of 16 pays.
// A call that names the Hopper family keeps its kernels.
bool has_few_queries(const ForwardCall& call, fa_family rival) {
  if (rival != FA_HOPPER) return has_rows_up_to(call, 48);
  const double bytes = double(visible_bytes(call)) * call.pass.batch * call.pass.kv_heads;
  const bool twice =
      call.attention.family != FA_HOPPER && (call.has(kFp8Cache) || bytes <= 64 << 20);
  return has_rows_up_to(call, twice ? 32 : 16);
}

// Where only the general forward is left, reading K and V again from L2 pays for more rows.
bool general_decode_pays(const ForwardCall& call, fa_family rival) {
  const bool unrivalled =
      call.has(kUnalignedCache) || (call.has(kFp8Cache) && call.masks.bias.data);
  return unrivalled ? has_rows_up_to(call, 128) : has_few_queries(call, rival);
}

void plan_decode(const ForwardCall& call, const Needs& needs, Plan& plan) {
  const Pass& p = call.pass;
  const Entry& kernel = decode_kernel(call, needs);
  DecodeParams params{forward_params(call)};
  params.appends = appends_in_decode(call);
  if (params.appends) {
    params.new_rows = new_rows(call);
  } else {
    plan_append(call, params, plan);
  }
  const int units = p.kv_heads * ceil_div(call.longest_q * p.group.value, kernel.queries);
  const auto [shares, parts] = divide_keys(call, needs, kernel, units);
  params.shares = shares;
  params.kv_heads = Divisor(p.kv_heads);
  params.shares.fit(p.batch);
  params.partials.fixed_parts = Divisor(parts);
  params.partials.longest_q = call.longest_q;
  // What two blocks share must stay in L2 for the second. Memory is read in units of 64 bytes.
  if (units == p.kv_heads && rows_fill(call, 64)) {
    params.shares.most_evicted = int(most_evicted_keys(call) / kernel.keys);
    params.key_policy = streaming_policy(call);
  }
  const int64_t count = shares.count ? shares.count : int64_t{p.batch} * parts;
  if (shares.count || parts > 1) {
    const int64_t rows = (shares.count ? 2 : 1) * count * call.longest_q * p.heads;
    reserve_partials(call, shares.count, rows, params, plan);
  }
  params.schedule.heads = Divisor(units);
  plan.add_main({kernel, checked_count(count * units), params});
  plan_merge(call, shares.count ? shares.count : p.batch, params, plan);
}

}  // namespace fa::portable
