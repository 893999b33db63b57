"""What a caller asks for, whichever interface it came through."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from operator import attrgetter

from torch import Tensor


@dataclass(slots=True)
class Request:
    """One attention call. `csrc/include/flash_attn.h` defines each field's meaning.

    q is (batch, rows, heads, dim), or (rows, heads, dim) with `cu_seqlens_q`. k and v are laid out
    likewise, or as (pages, page size, heads, dim) with `page_table`.

    The fields are the operators' arguments, and saved `torch.export` programs hold those. So never
    rename, remove or reorder one: add new fields at the end, with a default that means "absent".
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None  # by default 1 / sqrt(dim), where dim also counts qv
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    deterministic: bool = False
    rng_state: Tensor | None = None
    chunk: int = 0
    splits: int = 0
    blind_lse: float = math.inf

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0  # a hint; 0 is unknown
    max_seqlen_k: int = 0
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    leftpad_k: Tensor | None = None
    batch_index: Tensor | None = None
    page_table: Tensor | None = None

    k_new: Tensor | None = None
    v_new: Tensor | None = None
    cu_seqlens_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = True
    rotary_positions: Tensor | None = None

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None

    sm_margin: int = 0  # multiprocessors to leave free for other streams
    bias: Tensor | None = None  # broadcasts to (batch, heads, q rows, rows of k or of the cache)
    qv: Tensor | None = None  # latent attention: qv v^T is added to q k^T
    # A block mask, in the format of `mask_format.py`.
    mask_by_query: Tensor | None = None
    mask_by_key: Tensor | None = None
    mask_runs: Tensor | None = None
    mask_bitmaps: Tensor | None = None
    top_left: bool = False  # align the diagonal at the top left, so that seqused_k does not move it
    # The keys that each block of queries may see, and the two sides of a block.
    indices: Tensor | None = None
    index_queries: int = 1
    index_keys: int = 1

    @property
    def rotary_moves_queries(self) -> bool:
        """Whether RoPE gives each query its own position, rather than its sequence's first."""
        return self.window_left >= 0 or self.window_right >= 0 or self.chunk > 0


FIELDS = tuple(field.name for field in fields(Request))
TENSOR_FIELDS = tuple(f.name for f in fields(Request) if f.type in (Tensor, Tensor | None))
OPTION_FIELDS = tuple(name for name in FIELDS if name not in TENSOR_FIELDS)
MASK_FIELDS = ("mask_by_query", "mask_by_key", "mask_runs", "mask_bitmaps")
DESCALE_FIELDS = ("q_descale", "k_descale", "v_descale")
INDEX_FIELDS = ("indices", "index_queries", "index_keys")
tensors_of, options_of = attrgetter(*TENSOR_FIELDS), attrgetter(*OPTION_FIELDS)

# What users call the fields whose names differ in the interfaces.
_SPELLING = {
    "scale": "softmax_scale",
    "dropout": "dropout_p",
    "chunk": "attention_chunk",
    "splits": "num_splits",
    "sinks": "s_aux",
    "seqused_k": "cache_seqlens (or seqused_k)",
    "leftpad_k": "cache_leftpad (or leftpad_k)",
    "batch_index": "cache_batch_idx",
    "page_table": "block_table (or page_table)",
    "k_new": "the new k",
    "v_new": "the new v",
    "cu_seqlens_new": "cu_seqlens_k_new",
    "rotary_positions": "rotary_seqlens",
    "bias": "attn_bias (or attn_mask)",
    **dict.fromkeys(MASK_FIELDS, "block_mask"),
    **dict.fromkeys(("index_queries", "index_keys"), "index_block"),
}


def spelling(field: str) -> str:
    """A field's name in error messages."""
    return _SPELLING.get(field, field)


@dataclass(slots=True)
class Sizes:
    """What the checks learnt from a request's shapes, so that nothing reads them twice."""

    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    q_rows: int  # extent of q's row axis: the length, or the packed total
    k_rows: int  # the same for k and v, or the page size
    k_batches: int  # extent of their batch axis: batch, cache rows or pages; 1 if packed
    max_q: int  # longest lengths; hints that must never change a result
    max_k: int
    scale: float


@dataclass(slots=True)
class Backprop:
    """What a backward pass reads, and the tensors that it fills, which may be strided."""

    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor | None
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # contiguous, with the bias's shape and dtype
    dqv: Tensor | None = None  # needed with qv
    # Whether dq, dk and dv are new and have no views, so that `set_` may give them other memory.
    is_new: bool = False
    wants_delta: bool = True  # if not, it may stay unwritten, and a replay takes None for it


# A pass's operands are the request's tensors that are not None, and then these.
FORWARD_OPERANDS = ("out", "lse")
BACKWARD_OPERANDS = (*(field.name for field in fields(Backprop) if field.type is not bool), "delta")
Operands = tuple[Tensor | None, ...]

backprop_tensors = attrgetter(*BACKWARD_OPERANDS[:-1])


def operands_of(
    request: Request, names: Iterable[str], *more: Tensor | None
) -> dict[str, Tensor | None]:
    """A pass's operands by name. `more` are those that `names` lists."""
    pairs = zip(TENSOR_FIELDS, tensors_of(request), strict=True)
    present = {field: tensor for field, tensor in pairs if tensor is not None}
    return present | dict(zip(names, more, strict=True))
