#include "plan/call.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "host/error.h"
#include "plan/masks.h"

namespace fa {
namespace {

Window to_window(const fa_attention& a) {
  const auto side = [](int64_t size) {
    return int(size < 0 || size > kMaxLength ? kMaxLength : size);
  };
  return {side(a.window_left), side(a.window_right), a.chunk > 0, a.top_left != 0,
          Divisor(a.chunk > 0 ? side(a.chunk) : 1)};
}

float scale_of(const fa_attention& a) {
  const double dim = double(a.head_dim + (a.qv.data ? a.value_dim : 0));
  return float(a.scale == FA_DEFAULT_SCALE ? 1 / std::sqrt(dim) : a.scale);
}

Pass to_pass(const fa_attention& a) {
  const int bytes = element_bytes(a.element);
  return {
      .batch = int(a.batch),
      .heads = int(a.heads),
      .kv_heads = int(a.kv_heads),
      .head_dim = int(a.head_dim),
      .value_dim = int(a.value_dim),
      .group = Divisor(int(a.heads / a.kv_heads)),
      .queries = {int(a.q_rows), a.cu_seqlens_q, a.seqused_q},
      .keys = {int(a.k_rows), a.cu_seqlens_k, a.seqused_k},
      .cache = {.batches = int(a.k_batches),
                .trims = a.seqused_k || a.leftpad_k,
                .leftpad = a.leftpad_k,
                .capacity = int(a.k_rows)},
      .window = to_window(a),
      .scale = scale_of(a),
      .modifiers = {.softcap = float(a.softcap),
                    .alibi_slopes = a.alibi_slopes,
                    .alibi_batch_stride = a.alibi_batch_stride,
                    .rng_state = a.dropout > 0 ? a.rng_state : nullptr,
                    .dropout_threshold = uint32_t(a.dropout * 65536),
                    .dropout_gain = float(1 / (1 - a.dropout))},
      .q = to_tensor(a.q, bytes),
      .k = to_tensor(a.k, bytes),
      .v = to_tensor(a.v, bytes),
      .out = to_tensor(a.out, 2),
      .lse = a.lse,
  };
}

Indices to_indices(const fa_indices& given) {
  if (!given.data) return {};
  const int bytes = element_bytes(given.element);
  return {static_cast<const char*>(given.data),
          given.batch_stride * bytes,
          given.block_stride * bytes,
          given.head_stride * bytes,
          fa_element(given.element),
          int(given.entries),
          std::countr_zero(uint64_t(given.block_queries)),
          std::countr_zero(uint64_t(given.block_keys))};
}

Features features_of(const fa_attention& a, const Pass& p) {
  const Modifiers& m = p.modifiers;
  const float least_scale =
      m.alibi_slopes ? 1e-9f : 0;  // the Hopper kernels divide the slopes by it
  return (m.softcap > 0 ? kSoftcap : 0) | (m.alibi_slopes ? kAlibi : 0) |
         (m.rng_state ? kDropout : 0) | (p.scale <= least_scale ? kAnyScale : 0) |
         (p.cache.leftpad ? kLeftPad : 0) | (a.qv.data ? kQv : 0) | (a.indices.data ? kIndices : 0);
}

int hinted(int64_t hint, const Axis& axis) {
  return int(axis.offsets && hint > 0 ? std::min<int64_t>(hint, axis.rows) : axis.rows);
}

}  // namespace

Tensor to_tensor(const fa_tensor& tensor, int bytes) {
  return {static_cast<char*>(tensor.data), tensor.batch_stride * bytes, tensor.row_stride * bytes,
          tensor.head_stride * bytes};
}

int checked_count(int64_t count) {
  require(count <= kMaxLength, "the call has more than 2^30 tiles; split the batch");
  return int(count);
}

Call::Call(const fa_attention& call, const fa_masks& given_masks, const Device& gpu,
           int64_t sm_margin)
    : attention(call),
      device(gpu),
      pass(to_pass(call)),
      masks(to_masks(given_masks, pass)),
      indices(to_indices(call.indices)),
      features(features_of(call, pass)),
      longest_q(hinted(call.max_q, pass.queries)),
      longest_k(hinted(call.max_k, pass.keys)),
      multiprocessors(gpu.multiprocessors -
                      int(std::clamp<int64_t>(sm_margin, 0, gpu.multiprocessors - 1))) {}

ForwardCall::ForwardCall(const fa_forward_call& call, const Device& gpu)
    : Call(call.attention, call.masks, gpu, call.sm_margin), given(call) {
  if (call.fp8_cache) {
    pass.k = to_tensor(attention.k, 1);
    pass.v = to_tensor(attention.v, 1);
  }
  features |= (call.page_table ? kPages : 0) | (call.fp8_cache ? kFp8Cache : 0) |
              (call.invariant ? kInvariance : 0);
  Cache& cache = pass.cache;
  cache.batch_index = call.batch_index;
  cache.trims |= call.batch_index || call.page_table;
  if (call.k_dim) {
    features |= kUnalignedCache;
    cache.k_bytes = int(call.k_dim) * key_bytes(), cache.v_bytes = int(call.v_dim) * key_bytes();
  }
  if (call.append) cache.appended = {int(call.append->rows), call.append->cu_seqlens};
  if (call.page_table) add_pages();
  features |= mask_features(masks, pass);
}

BackwardCall::BackwardCall(const fa_backward_call& call, const Device& gpu)
    : Call(call.attention, call.masks, gpu, call.sm_margin), given(call) {
  features |= mask_features(masks, pass);
}

void ForwardCall::add_pages() {
  Cache& cache = pass.cache;
  cache.page_table = given.page_table;
  cache.page_table_stride = given.page_table_stride;
  cache.page_size = Divisor(pass.keys.rows);
  cache.capacity = int(std::min<int64_t>(given.pages_per_sequence * attention.k_rows, kMaxLength));
  const bool hinted = attention.cu_seqlens_k && attention.max_k > 0;
  longest_k = int(hinted ? std::min<int64_t>(attention.max_k, cache.capacity) : cache.capacity);
}

int ForwardCall::visible_keys() const {
  const Window& window = pass.window;
  if (window.top_left) return std::min(longest_k, longest_q + window.right);
  // A query's diagonal is at most longest_q keys from the end, so only the left side limits this.
  const int left = window.chunked ? std::min(window.left, window.chunk.value) : window.left;
  return int(std::min<int64_t>(longest_k, int64_t{left} + longest_q));
}

bool Call::k_is_v() const {
  const Pass& p = pass;
  return p.head_dim == p.value_dim && p.k.data == p.v.data &&
         p.k.batch_stride == p.v.batch_stride && p.k.row_stride == p.v.row_stride &&
         p.k.head_stride == p.v.head_stride;
}

bool Call::uneven() const {
  const Pass& p = pass;
  return p.window.left < kMaxLength || p.window.right < kMaxLength || p.window.chunked ||
         p.queries.offsets || p.keys.offsets || p.queries.used || p.keys.used ||
         has(kBlockMask | kMask | kIndices);
}

double Call::typical_q() const {
  if (typical_length) return std::min<double>(typical_length, longest_q);
  const Axis& axis = pass.queries;
  const double mean = std::min<double>(double(axis.rows) / pass.batch, longest_q);
  return axis.offsets ? std::sqrt(mean * longest_q) : longest_q;
}

double Call::typical_k() const {
  if (typical_length) return std::min<double>(typical_length, longest_k);
  const Axis& axis = pass.keys;
  const double mean = std::min<double>(double(axis.rows) / pass.batch, longest_k);
  return axis.offsets && !pass.cache.page_table ? std::sqrt(mean * longest_k) : longest_k;
}

double Call::keys_seen() const {
  const Window& window = pass.window;
  double keys = typical_k();
  if (window.top_left) keys = std::min(keys, typical_q() + window.right);
  if (window.right == 0) keys -= std::min(typical_q(), keys) / 2;
  keys = std::min(keys, double(window.left) + window.right + 1);
  return window.chunked ? std::min<double>(keys, window.chunk.value) : keys;
}

double Call::operations() const {
  const Pass& p = pass;
  const double positions = double(p.queries.rows) * (p.queries.offsets ? 1 : p.batch);
  return 2 * positions * p.heads * keys_seen() * (p.head_dim + p.value_dim);
}

int64_t Call::slots(const Axis& axis, int tile_rows, int rows_per_position) const {
  const int rows = axis.rows * rows_per_position;
  if (axis.offsets) return first_slot(rows, packed_sequences - 1, tile_rows);
  return int64_t{pass.batch} * std::max(ceil_div(rows, tile_rows), 1);
}

Schedule Call::schedule(const Axis& axis, const Tiling& tiling) const {
  return {
      .count = checked_count(slots(axis, tiling.rows, tiling.rows_per_position) * tiling.heads),
      .tile = Divisor(tiling.rows),
      .rows_per_position = tiling.rows_per_position,
      .heads = Divisor(tiling.heads),
      // Enough short tiles to fill the gaps that the long ones leave, and few enough for L2.
      .tail_tiles = uneven() ? 3 * multiprocessors : 0,
      .interleaves = false,
      .reverse = tiling.reverse,
      .end = axis.ranks ? axis.ranks + pass.batch + 2 : nullptr,
  };
}

Schedule Call::memory_order(const Axis& axis, int tile_rows, int heads) const {
  Schedule order = schedule(axis, {tile_rows, heads});
  order.tail_tiles = kMaxLength;
  return order;
}

}  // namespace fa
