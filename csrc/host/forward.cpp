#include "host/forward.h"

#include <algorithm>
#include <numeric>

#include "host/error.h"
#include "host/tensor_map.h"
#include "host/validate.h"

namespace fa {

ForwardPass::ForwardPass(const fa_forward_call& call, void* workspace)
    : Pass(call.attention, workspace), call_(call) {
  describe_cache();
  if (call.append) plan_append(*call.append);
  // TMA copies whole boxes of a page, and a left pad may end inside one.
  hopper_ = hopper_serves(Role::kHopperForward) && !(call.page_table && attention_.leftpad_k);
  require(hopper_ || attention_.element != FA_E4M3,
          "FP8 needs the hopper kernels on a GPU of compute capability 9.0, a positive scale, and "
          "neither ALiBi, dropout, nor a left pad in a paged cache");
  decodes() ? plan_decode() : plan_tiles();

  params_.problem = problem_;
  params_.sinks = call.sinks;
  params_.blind_lse = float(call.blind_lse);
  if (call.descale) {
    const auto descale = [&](int i) {
      return Descale{call.descale[i].data, call.descale[i].batch_stride,
                     call.descale[i].head_stride};
    };
    params_.q_descale = descale(0);
    params_.k_descale = descale(1);
    params_.v_descale = descale(2);
  }
}

void ForwardPass::describe_cache() {
  Cache& cache = problem_.cache;
  cache.batch_index = call_.batch_index;
  if (!call_.page_table) return;
  cache.page_table = call_.page_table;
  cache.page_table_stride = call_.page_table_stride;
  cache.page_size = Divisor(problem_.keys.rows);
  cache.capacity = int(std::min<int64_t>(call_.pages_per_sequence * attention_.k_rows, kMaxLength));
  const bool hinted = attention_.cu_seqlens_k && attention_.max_k > 0;
  longest_k_ = int(hinted ? std::min<int64_t>(attention_.max_k, cache.capacity) : cache.capacity);
}

void ForwardPass::plan_append(const fa_append& append) {
  Problem& p = problem_;
  const int bytes = element_bytes(attention_.element);
  p.cache.appended = {int(append.rows), append.cu_seqlens};
  append_ = {.problem = p,
             .keys = schedule(p.cache.appended, {.rows = 1, .heads = 1}),
             .k = to_tensor(append.k, bytes),
             .v = to_tensor(append.v, bytes)};
  if (!append.rotary_cos) return;
  append_.rotary = {.cos = append.rotary_cos,
                    .sin = append.rotary_sin,
                    .bf16 = append.rotary_element == FA_BF16,
                    .interleaved = append.rotary_interleaved != 0,
                    .moves_queries = append.rotary_moves_queries != 0,
                    .rows = int(std::min<int64_t>(append.rotary_rows, kMaxLength)),
                    .dim = int(append.rotary_dim),
                    .positions = append.rotary_positions};
  append_.queries = schedule(p.queries, {.rows = 1, .heads = 1});
  const int64_t head = p.head_dim * bytes, row = p.heads * head, entry = p.queries.rows * row;
  p.q = append_.rotated_q = {arena_.take<char>(p.queries.offsets ? entry : p.batch * entry), entry,
                             row, head};
}

// The decode kernel reads K and V once for each 16 rows, so it serves only a few.
bool ForwardPass::decodes() const {
  const int rows = longest_q_ * problem_.group.value;
  return rows <= (hopper_ ? 16 : 48) && longest_k_ > longest_q_ && attention_.dropout == 0 &&
         attention_.element != FA_E4M3;
}

void ForwardPass::plan_decode() {
  const Problem& p = problem_;
  Needs any_variant = needs_;
  any_variant.modified = false;
  hopper_ = false;
  main_ = &find_kernel(Role::kPortableDecode, any_variant);
  const int units = p.kv_heads * ceil_div(longest_q_ * p.group.value, main_->queries);
  // One block on each SM already saturates memory; more would only lengthen the merge.
  const int shares = device_.multiprocessors / units,
            sequences = p.batch + (p.queries.offsets ? 2 : 0);

  // Every block reads all lengths to find its share, which a very large batch would not repay.
  const int64_t automatic = p.batch > 256 ? 1 : std::min(shares, longest_k_ / (2 * main_->keys));
  const bool ragged = call_.splits == 0 && p.batch > 1 && (p.keys.used || p.keys.offsets);
  const int splits =
      allowed_splits(ragged ? automatic : std::min<int64_t>(automatic, shares / p.batch));
  reserve_partials(splits);
  params_.decode_shares = ragged && splits > 1 ? shares : 0;
  params_.schedule.heads = Divisor(units);
  const int64_t slots = params_.decode_shares ? shares + sequences : int64_t{sequences} * splits;
  blocks_ = checked_count(slots * units);
}

// A tall tile pays where its edges waste little, and where there are several for each SM.
bool ForwardPass::tall_tiles_pay() const {
  const Problem& p = problem_;
  const int64_t rows = int64_t{p.queries.offsets ? 1 : p.batch} * p.queries.rows * p.heads;
  const bool narrow_edges = hopper_fold() >= 4 || (needs_.dim_class == 96 && longest_q_ >= 4096);
  return narrow_edges && rows >= 1024 * device_.multiprocessors;
}

void ForwardPass::plan_tiles() {
  const Problem& p = problem_;
  needs_.tall = hopper_ && tall_tiles_pay();
  main_ = &find_kernel(hopper_ ? Role::kHopperForward : Role::kPortableForward, needs_);
  const int fold = hopper_ ? hopper_fold() : p.group.value, heads = p.heads / fold;

  // Split only what leaves SMs idle: few queries against many keys.
  const int64_t tiles = int64_t{p.batch} * heads * ceil_div(longest_q_ * fold, main_->queries);
  const int64_t automatic =
      std::min<int64_t>(device_.multiprocessors / tiles, longest_k_ / (4 * main_->keys));
  const int splits = allowed_splits(longest_k_ / 4 >= longest_q_ ? automatic : 1);
  reserve_partials(splits);

  Schedule& order = params_.schedule;
  order = schedule(p.queries, {main_->queries, checked_count(int64_t{heads} * splits), fold, true});
  blocks_ = hopper_ ? persistent_blocks(order) : order.count;
  counts_ = blocks_ < order.count && uneven();
  if (counts_) order.counter = arena_.take<int>(1);
  params_.key_alignment = call_.page_table ? std::gcd(p.keys.rows, main_->keys & -main_->keys) : 1;
  if (attention_.element == FA_E4M3) plan_transposition();
}

// Transposing V ahead costs a pass over it, which only enough queries for each key repay. A cache
// is left alone, as the copy would need room for all of its capacity.
void ForwardPass::plan_transposition() {
  const Problem& p = problem_;
  const int64_t readers = std::min<int64_t>(longest_q_, int64_t{p.window.left} + p.window.right);
  const int64_t rows = slots(p.keys, kTransposedKeys) * main_->value_dim;
  const bool cached = call_.page_table || call_.batch_index || call_.append || p.cache.leftpad;
  if (readers * p.group.value < 4096 || cached || rows > kMaxLength) return;
  Needs plain = needs_;
  plain.modified = false;
  transposer_ = try_kernel(Role::kHopperTranspose, plain);
  if (!transposer_) return;
  const int64_t head = rows * kTransposedKeys;
  params_.transposed_v = {arena_.take<char>(p.kv_heads * head), 0, kTransposedKeys, head};
  params_.key_alignment = kTransposedKeys;
}

int ForwardPass::allowed_splits(int64_t automatic) const {
  // The merge kernel visits every row, and so cannot spare the unused ones.
  if (problem_.queries.used) return 1;
  return int(std::clamp<int64_t>(call_.splits > 0 ? call_.splits : automatic, 1, kMaxSplits));
}

void ForwardPass::reserve_partials(int splits) {
  const Problem& p = problem_;
  Partials& partials = params_.partials;
  partials.splits = splits;
  if (splits == 1) return;
  partials.rows =
      checked_count(int64_t{p.queries.offsets ? 1 : p.batch} * p.heads * p.queries.rows);
  partials.out = arena_.take<float>(splits * partials.rows * p.value_dim);
  partials.lse = arena_.take<float>(splits * partials.rows);
  partials.counts = arena_.take<int>(partials.rows);
}

void ForwardPass::launch() const {
  const Launcher launcher(device_, attention_.stream);
  const fa_element element = needs_.element;
  TensorMaps maps;
  if (hopper_) {
    const int keys = call_.page_table ? params_.key_alignment : main_->keys;
    maps = make_tensor_maps(problem_, element_bytes(element),
                            {64 / hopper_fold(), hopper_fold(), keys}, problem_.out);
  }
  if (call_.append) {
    launcher.launch(support_kernel(Role::kAppend, element),
                    append_.keys.count + append_.queries.count, {&append_});
  }
  if (transposer_) {
    maps.out = make_transposed_map(params_.transposed_v, problem_.kv_heads, main_->value_dim);
    ForwardParams ahead = params_;
    ahead.schedule = memory_order(problem_.keys, kTransposedKeys, problem_.kv_heads);
    launcher.launch(*transposer_, ahead.schedule.count, {&ahead, &maps});
  }
  if (counts_) {
    // This one must not start early: the attention kernel reads its inputs without waiting for it.
    launcher.launch(support_kernel(Role::kZeroCounter, element), 1, {&params_.schedule.counter},
                    false);
  }
  launcher.launch(*main_, blocks_, {&params_, &maps});
  if (params_.partials.splits > 1) {
    const Entry& merge = support_kernel(Role::kMerge, element == FA_E4M3 ? FA_BF16 : element);
    launcher.launch(merge, int(ceil_div(params_.partials.rows, merge.queries)), {&params_});
  }
}

}  // namespace fa
