#include "api/validate.h"

#include <bit>
#include <cmath>

#include "host/error.h"
#include "shared/elements.h"
#include "shared/params.h"

namespace fa {
namespace {

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

void validate(const fa_tensor& tensor, int bytes, const char* name, int alignment = 16) {
  const int64_t strides = tensor.batch_stride | tensor.row_stride | tensor.head_stride;
  if (tensor.data && strides >= 0 && (uintptr_t(tensor.data) | strides * bytes) % alignment == 0)
    return;
  throw Failure{FA_INVALID, std::string(name) +
                                " must have an address and strides that are multiples of " +
                                std::to_string(alignment) + " bytes"};
}

// Nothing else of a call may be read before this holds.
void require_version(const fa_attention& a) {
  require(a.abi_version != 0,
          "abi_version is 0: start the call from fa_forward_defaults() or fa_backward_defaults()");
  if (a.abi_version == FA_ABI_VERSION) return;
  throw Failure{FA_INVALID, "abi_version is " + std::to_string(a.abi_version) +
                                ", and this library has " + std::to_string(FA_ABI_VERSION) +
                                ": compile the program with the library's flash_attn.h"};
}

void validate(const fa_indices& indices, const fa_attention& a) {
  require(within(indices.element, FA_INT32, FA_INT64), "indices must be FA_INT32 or FA_INT64");
  require((indices.batch_stride | indices.block_stride | indices.head_stride) >= 0 &&
              uintptr_t(indices.data) % element_bytes(indices.element) == 0,
          "indices must be aligned to their type, and have no negative stride");
  const int64_t queries = indices.block_queries, keys = indices.block_keys;
  require(queries == 1 || (!a.cu_seqlens_q && (queries == 64 || queries == 128)),
          "a block of indices must have 1, 64 or 128 queries, and 1 if q is packed");
  require(within(keys, 1, 128) && std::has_single_bit(uint64_t(keys)),
          "a block of indices must have a power of two of keys, up to 128");
  require(within(indices.entries, 1, kMaxLength / keys),
          "a row of indices must name from 1 to 2^30 - 1024 keys");
  require(a.element != FA_E4M3, "indices need 16-bit queries");
}

void validate(const fa_attention& a, bool fp8_cache = false, int key_alignment = 16) {
  require(within(a.family, FA_AUTO, FA_TURING), "family must be an fa_family");
  require(within(a.element, FA_FP16, FA_E4M3), "element must be FA_FP16, FA_BF16 or FA_E4M3");
  const int bytes = element_bytes(a.element), key_bytes = fp8_cache ? 1 : bytes;
  for (const int64_t dim : {a.head_dim, a.value_dim}) {
    require(within(dim, 1, a.element == FA_E4M3 ? 256 : 512) && dim * key_bytes % 16 == 0,
            "head sizes must be multiples of 16 bytes, and at most 512, or 256 for FP8 queries");
  }
  for (const int64_t size : {a.batch, a.heads, a.kv_heads, a.q_rows, a.k_rows, a.k_batches}) {
    require(within(size, 1, kMaxLength), "batch, heads and lengths must be from 1 to 2^30 - 1024");
  }
  require(a.heads % a.kv_heads == 0, "heads must be a multiple of kv_heads");
  require(a.q_rows * (a.heads / a.kv_heads) <= kMaxLength,
          "query rows times heads per KV head must be at most 2^30 - 1024");
  require(a.scale == FA_DEFAULT_SCALE || std::isfinite(float(a.scale)),
          "the softmax scale must be finite");
  require(std::isfinite(float(a.softcap)), "softcap must be finite");
  require(a.dropout >= 0 && a.dropout < 1, "dropout must be at least 0 and less than 1");
  require(a.dropout == 0 || a.rng_state, "dropout needs rng_state");
  validate(a.q, bytes, "q");
  validate(a.k, key_bytes, "k", key_alignment);
  validate(a.v, key_bytes, "v", key_alignment);
  validate(a.out, 2, "out");
  if (a.indices.data) validate(a.indices, a);
  if (!a.qv.data) return;
  require(a.element != FA_E4M3, "qv needs 16-bit queries");
  require(a.head_dim <= 64, "with qv, the head size of q and k must be at most 64");
  validate(a.qv, 2, "qv");
}

void validate(const fa_bias& bias, const fa_attention& a) {
  require(bias.element == a.element || bias.element == FA_FP32 || bias.element == FA_BOOL,
          "a bias must have q's type, or be fp32 or bool");
  require((bias.batch_stride | bias.head_stride | bias.query_stride | bias.key_stride) >= 0 &&
              uintptr_t(bias.data) % element_bytes(bias.element) == 0,
          "a bias must be aligned to its type, and have no negative stride");
}

void validate(const fa_masks& masks, const fa_attention& a) {
  const fa_block_mask& blocks = masks.blocks;
  if (!masks.bias.data && !blocks.by_query.data) return;
  require(!a.cu_seqlens_q && !a.cu_seqlens_k,
          "a bias or a block mask needs sequences that are not packed");
  require(a.element != FA_E4M3, "a bias or a block mask needs 16-bit queries");
  require(!a.indices.data, "indices exclude a bias and a block mask");
  if (masks.bias.data) validate(masks.bias, a);
  require(within(blocks.run_count, 0, blocks.runs ? kMaxLength : 0) &&
              within(blocks.bitmap_count, 0, blocks.bitmaps ? kMaxLength : 0),
          "a block mask needs its runs and bitmaps, and at most 2^30 - 1024 of each");
}

void require_key_batches(const fa_attention& a) {
  require(a.cu_seqlens_k || a.k_batches >= a.batch, "k and v must have a row for each sequence");
}

void validate(const fa_append& append, const fa_attention& a) {
  require(a.seqused_k && !a.cu_seqlens_k,
          "appending needs seqused_k, and a cache that is not packed");
  require(!a.top_left, "new rows lie at the bottom right, so appending excludes top_left");
  require(within(append.rows, 0, kMaxLength), "appended rows must be from 0 to 2^30 - 1024");
  if (append.rows > 0) {
    validate(append.k, element_bytes(a.element), "the new k");
    validate(append.v, element_bytes(a.element), "the new v");
  }
  if (!append.rotary_cos) return;
  require(append.rotary_sin && append.rotary_rows > 0,
          "rotary needs both tables, with at least one row");
  require(within(append.rotary_element, FA_FP16, FA_BF16) || append.rotary_element == FA_FP32,
          "rotary tables must be fp16, bf16 or fp32");
  require(within(append.rotary_dim, 2, a.head_dim) && append.rotary_dim % 2 == 0,
          "rotary_dim must be even, and from 2 to the head size");
}

}  // namespace

void validate(const fa_forward_call& call) {
  const fa_attention& a = call.attention;
  require_version(a);
  validate(a, call.fp8_cache, call.k_dim ? 4 : 16);
  const int word = call.fp8_cache ? 4 : 2;  // in elements
  const auto ends_near = [&](int64_t dim, int64_t padded) {
    return within(dim, padded - 3 * word, padded) && dim % word == 0;
  };
  require(
      (!call.k_dim && !call.v_dim) || (a.element != FA_E4M3 && ends_near(call.k_dim, a.head_dim) &&
                                       ends_near(call.v_dim, a.value_dim)),
      "k_dim and v_dim need 16-bit queries, and must be multiples of 4 bytes that round up to the "
      "head sizes");
  validate(call.masks, a);
  require(!call.fp8_cache || a.element != FA_E4M3, "fp8_cache needs 16-bit queries");
  require(call.splits >= 0, "splits must not be negative");
  if (call.page_table) {
    require(!call.batch_index, "a page table and a batch index exclude each other");
    require(within(call.pages_per_sequence, 1, kMaxLength),
            "a page table needs at least one column");
  } else if (call.batch_index) {
    require(!a.cu_seqlens_k, "packed keys and a batch index exclude each other");
  } else {
    require_key_batches(a);
  }
  if (call.append) validate(*call.append, a);
  require(!call.descale || a.element == FA_E4M3 || call.fp8_cache, "descales need FP8 inputs");
}

void validate(const fa_backward_call& call) {
  require_version(call.attention);
  validate(call.attention);
  require_key_batches(call.attention);
  require(call.attention.element != FA_E4M3, "FP8 has no backward pass");
  require(call.attention.lse, "the backward pass needs lse");
  require(call.delta || !call.dbias.data, "dbias needs delta");
  validate(call.masks, call.attention);
  require(!call.masks.blocks.by_query.data == !call.masks.blocks.by_key.data,
          "the backward pass needs a block mask in both directions");
  if (call.dbias.data) {
    require(call.masks.bias.data && call.dbias.element != FA_BOOL && !call.attention.leftpad_k,
            "dbias must be a float, and needs a bias and no left pad");
    validate(call.dbias, call.attention);
  }
  validate(call.dout, 2, "dout");
  validate(call.dq, 2, "dq");
  validate(call.dk, 2, "dk");
  validate(call.dv, 2, "dv");
  if (call.attention.qv.data) validate(call.dqv, 2, "dqv");
}

}  // namespace fa
