/* The C interface of the kernel library.
 *
 * The library allocates nothing, never synchronises, and never exits the process. Every call sets
 * its device and restores the previous one. Every struct field is eight bytes wide, so there is no
 * padding. A null pointer means that the feature is absent.
 *
 * Arrays of lengths, offsets and pages are contiguous int32 on the device. They may hold anything:
 * no kernel leaves its tensors. A sequence whose seqused_k or batch_index is negative is padding:
 * it appends nothing and sees no key. Keys that its length counts but that have no place, because
 * they lie past the cache or would be appended to pages that it lacks, are missing. A query that
 * would see one gets NaN, and the others are right.
 *
 * Start each call from fa_forward_defaults() or fa_backward_defaults(). Then set the element type,
 * the sizes and the tensors. A struct that is only zeroed is refused.
 *
 * ABI policy. FA_ABI_VERSION rises whenever a struct, a function or the meaning of a field changes,
 * and never in a patch release. Each call carries the version that it was compiled with. A library
 * serves only its own version, and returns FA_INVALID for any other: compile again with its header.
 * `abi_version` stays the first field, and fa_abi_version, fa_last_error and FA_INVALID never
 * change. A new field's default leaves its feature off, so such a program needs no edit for it.
 */
#ifndef FLASH_ATTN_H_
#define FLASH_ATTN_H_

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef _WIN32
#define FA_EXPORT __declspec(dllexport)
#else
#define FA_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define FA_ABI_VERSION 4

/* As `scale`: 1 / sqrt(head_dim), or 1 / sqrt(head_dim + value_dim) with qv. */
#define FA_DEFAULT_SCALE (-1e300)

typedef enum {
  FA_OK = 0,
  FA_NEEDS_WORKSPACE = 1, /* nothing was launched; the plan gives the size */
  FA_INVALID = 2,         /* the call breaks a rule of this header */
  FA_NOT_BUILT = 3,       /* a build flag, which the message names, left the kernel out */
  FA_NO_CODE = 4,         /* the library has no code for this GPU, or the driver is too old */
  FA_CUDA_ERROR = 5,
  FA_UNSUPPORTED = 6 /* the family has no kernel for such a call; the message says what it lacks */
} fa_status;

typedef enum {
  FA_FP16 = 0,
  FA_BF16 = 1,
  FA_E4M3 = 2,
  FA_FP32 = 3,
  FA_BOOL = 4,
  FA_INT32 = 5,
  FA_INT64 = 6
} fa_element;

typedef enum {
  FA_AUTO = 0,
  FA_HOPPER = 1,
  FA_PORTABLE = 2,
  FA_PORTABLE_99K = 3,
  FA_TURING = 4
} fa_family;

/* Axes (batch, row, head, dim), strides in elements. The last axis is contiguous, and the address
 * and each stride are multiples of 16 bytes. Packed tensors have a batch stride of 0. */
typedef struct {
  void* data;
  int64_t batch_stride, row_stride, head_stride;
} fa_tensor;

/* The keys that each block of queries may see. Axes (batch, block of queries, KV head, entry), with
 * strides in entries; 0 broadcasts an axis, and the last is contiguous. Packed queries have a block
 * for each row of q, and a batch stride of 0. Entry e names the keys from e * block_keys up to
 * (e + 1) * block_keys, counted from the first key after the sequence's left pad. One that is
 * negative or past the end names nothing, and a repeat may count once or twice. */
typedef struct {
  const void* data;
  int64_t element; /* FA_INT32 or FA_INT64 */
  int64_t batch_stride, block_stride, head_stride;
  int64_t entries;
  int64_t block_queries; /* 1, 64 or 128; 1 if q is packed */
  int64_t block_keys;    /* a power of two, up to 128 */
} fa_indices;

/* What forward and backward have in common. */
typedef struct {
  int64_t abi_version; /* FA_ABI_VERSION */
  int64_t device;
  void* stream;
  int64_t family;  /* fa_family */
  int64_t element; /* fa_element of q, k and v; out is bf16 for FA_E4M3 */

  int64_t batch, heads, kv_heads;
  int64_t head_dim, value_dim; /* multiples of 16 bytes, at most 512 elements; FA_E4M3: 256 */
  int64_t q_rows;              /* extent of q's row axis: the length, or the packed total */
  int64_t k_rows;              /* the same for k and v, or the page size */
  int64_t k_batches;           /* extent of their batch axis: batch, cache rows, pages; packed: 1 */
  int64_t max_q, max_k;        /* longest lengths; hints that only choose among kernels */

  /* (batch + 1) offsets of packed rows. Rows outside every sequence get zeros in out and in the
   * gradients. A tail of zeros or -1 stands for empty sequences. With a page table, cu_seqlens_k
   * gives only the lengths. */
  const int32_t *cu_seqlens_q, *cu_seqlens_k;
  /* (batch) rows in use of each sequence; seqused_k counts the left pad, and not the rows that
   * this call appends. Rows that these three leave out are not written: the caller zeroes them. */
  const int32_t *seqused_q, *seqused_k, *leftpad_k;

  /* Windows, chunks and ALiBi count from a query's diagonal. For query i of sq, over sk keys, that
   * is key i + sk - sq; or key i, if top_left is not 0. */
  int64_t window_left, window_right; /* inclusive; negative is unbounded; causal is right = 0 */
  int64_t chunk;    /* if positive, a query sees only keys j with j / chunk == diagonal / chunk */
  int64_t top_left; /* not with an append */
  double scale, softcap;

  /* With uint32 arithmetic, s = rng_state, and rows counted from their sequence's start:
   *   mix(x):  x ^= x >> 16; x *= 0x7feb352d; x ^= x >> 15; x *= 0x846ca68b; x ^= x >> 16
   *   row    = mix(mix(s[0] + sequence * heads + head) ^ mix(s[1] + query))
   *   bits   = mix(row ^ (key / 2 * 0x9e3779b9))
   * A weight is kept if (key odd ? bits >> 16 : bits & 0xffff) >= floor(dropout * 65536). */
  double dropout;
  const int64_t* rng_state; /* two values, on the device */

  const float* alibi_slopes; /* (heads), or (batch, heads) with this stride */
  int64_t alibi_batch_stride;

  fa_tensor q, k, v, out;
  /* Contiguous (batch, heads, q_rows), or (heads, q_rows) when q is packed. Optional in forward. */
  float* lse;

  /* Latent attention: qv v^T is added to q k^T. qv has q's type and v's head size. The head size
   * of q is at most 64, and q is not FP8. */
  fa_tensor qv;
  fa_indices indices; /* not with FA_E4M3 queries, a bias or a block mask */
} fa_attention;

/* Rows to write into the cache at seqused_k before attending. */
typedef struct {
  fa_tensor k, v;
  int64_t rows;              /* extent of their row axis */
  const int32_t* cu_seqlens; /* (batch + 1), if they are packed */
  /* Contiguous (rotary_rows, rotary_dim / 2) RoPE tables, for the new keys and a copy of q. A
   * position outside them rotates to NaN. */
  const void *rotary_cos, *rotary_sin;
  int64_t rotary_element; /* FA_FP16, FA_BF16 or FA_FP32 */
  int64_t rotary_rows, rotary_dim, rotary_interleaved;
  int64_t rotary_one_position;     /* if not 0, all queries take their sequence's first position */
  const int32_t* rotary_positions; /* (batch) first positions; by default seqused_k */
} fa_append;

/* An fp32 factor for each (sequence, KV head). */
typedef struct {
  const float* data;
  int64_t batch_stride, head_stride;
} fa_descale;

/* Axes (batch, head, query, key), with any strides, in elements; 0 broadcasts an axis. A float is
 * added to the scores after the scale and softcap, and may be -inf. FA_BOOL has one byte, and hides
 * a key where that is 0. There is a column for each row of k or of a sequence's pages, so the
 * columns count the left pad. */
typedef struct {
  void* data;
  int64_t element; /* that of q, FA_FP32 or FA_BOOL */
  int64_t batch_stride, head_stride, query_stride, key_stride;
} fa_bias;

/* Pairs (first, end) of indices of runs, with axes (batch, query head, block of 128 owned rows).
 * Strides are in int32; 0 broadcasts an axis. */
typedef struct {
  const int32_t* data;
  int64_t batch_stride, head_stride, block_stride;
} fa_block_lists;

/* Which blocks of 128 x 128 scores are visited; the mask is absent if by_query is. A block of
 * queries visits runs of keys, and the backward pass needs the transpose too. Its indices are
 * clamped, like lengths. */
typedef struct {
  fa_block_lists by_query, by_key;
  /* (run_count, 3): the streamed rows [begin, end), from a multiple of 128 and in rising order, and
   * a bitmap. That is -1 if all of them are kept. Otherwise the run is one block. */
  const int32_t* runs;
  int64_t run_count;
  /* (bitmap_count, 128, 4): bit s % 32 of word [o % 128][s % 128 / 32] keeps streamed row s for
   * owned row o. The first half is for by_query, and the second holds their transposes, in order.
   */
  const uint32_t* bitmaps;
  int64_t bitmap_count;
} fa_block_mask;

/* Neither goes with packed sequences or FA_E4M3 queries. */
typedef struct {
  fa_bias bias;
  fa_block_mask blocks;
} fa_masks;

typedef struct {
  fa_attention attention;
  const float* sinks;         /* (heads) */
  double blind_lse;           /* the LSE of a row that sees no key and has no sink */
  int64_t splits;             /* about how many parts the keys are split into; 0 chooses */
  const int32_t* batch_index; /* (batch) cache row of each sequence */
  const int32_t* page_table;  /* (batch, pages_per_sequence) */
  int64_t page_table_stride, pages_per_sequence;
  const fa_append* append;   /* on the host */
  const fa_descale* descale; /* on the host: three, for q, k and v; only for what is FP8 */
  int64_t sm_margin;         /* multiprocessors that persistent kernels leave to others */
  fa_masks masks;
  /* If not 0, k and v are FA_E4M3 under 16-bit queries. Appended rows have q's type, and are
   * divided by their descale and saturated. */
  int64_t fp8_cache;
  /* If not 0, a query's output has the same bits in any batch, and whichever other queries of
   * its sequence the call has. `splits` is then ignored, and short sequences and decode are slower.
   */
  int64_t invariant;
  /* If not 0, the library may round q, k, v and the weights to 8-bit integers where that is faster.
   */
  int64_t allow_int8;
  /* If not 0, the rows of k and v end after so many elements, less than 16 bytes before their head
   * sizes, and the rest count as zeros. Those rows, their addresses and their strides need only be
   * multiples of 4 bytes. This spares a copy of such a cache, but takes slower kernels. */
  int64_t k_dim, v_dim;
} fa_forward_call;

typedef struct {
  fa_attention attention; /* out and lse are inputs; a sink needs no mention, as lse counts it */
  fa_tensor dout, dq, dk, dv;
  const float* dlse; /* laid out as lse */
  float* delta;      /* laid out as lse; receives sum(dout * out) - dlse. Only dbias needs it */
  int64_t deterministic;
  int64_t sm_margin;
  fa_masks masks;
  fa_bias dbias; /* the gradient, summed over each axis whose stride is 0; not with leftpad_k */
  fa_tensor dqv; /* needed with qv */
} fa_backward_call;

typedef struct {
  int64_t workspace_bytes; /* uninitialised device memory, aligned to 256 bytes */
  const char* family;      /* "hopper", "portable", "portable-99k" or "turing" */
  const char* kernel;      /* the main kernel's name; both strings live as long as the library */
} fa_plan;

/* Full attention with the usual scale, on device 0 and its default stream. The element type has no
 * default. */
static inline fa_attention fa_attention_defaults(void) {
  fa_attention attention;
  memset(&attention, 0, sizeof attention);
  attention.abi_version = FA_ABI_VERSION;
  attention.element = -1;
  attention.window_left = attention.window_right = -1;
  attention.scale = FA_DEFAULT_SCALE;
  return attention;
}

static inline fa_forward_call fa_forward_defaults(void) {
  fa_forward_call call;
  memset(&call, 0, sizeof call);
  call.attention = fa_attention_defaults();
  call.blind_lse = HUGE_VAL;
  return call;
}

static inline fa_backward_call fa_backward_defaults(void) {
  fa_backward_call call;
  memset(&call, 0, sizeof call);
  call.attention = fa_attention_defaults();
  return call;
}

/* A contiguous (batch, rows, heads, dim) tensor. With 0 rows, a packed (total, heads, dim) one. */
static inline fa_tensor fa_contiguous(void* data, int64_t rows, int64_t heads, int64_t dim) {
  const fa_tensor tensor = {data, rows * heads * dim, heads * dim, dim};
  return tensor;
}

FA_EXPORT int fa_abi_version(void);
/* JSON that describes the build: source fingerprint, targets, flags and nvcc. */
FA_EXPORT const char* fa_build_record(void);
/* The name of each kernel in the library, one to a line. */
FA_EXPORT const char* fa_kernel_names(void);
/* The kinds of kernel, in the order in which a call tries them, one to a line. Tabs separate the
 * name, the element types, the largest head size, the features, and when the kind is chosen. */
FA_EXPORT const char* fa_kernel_table(void);
/* Why this thread's last call failed. */
FA_EXPORT const char* fa_last_error(void);

/* These return an fa_status. A plan launches nothing and reads no device memory. */
FA_EXPORT int fa_plan_forward(const fa_forward_call* call, fa_plan* plan);
FA_EXPORT int fa_plan_backward(const fa_backward_call* call, fa_plan* plan);
FA_EXPORT int fa_forward(const fa_forward_call* call, void* workspace, int64_t workspace_bytes);
FA_EXPORT int fa_backward(const fa_backward_call* call, void* workspace, int64_t workspace_bytes);

#ifdef __cplusplus
}
#endif

#endif
