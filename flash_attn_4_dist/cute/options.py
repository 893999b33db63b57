"""The options that FlashAttention-4's functions share, as a request.

`pack_gqa`, `min_seqlen_k`, `seqlen_k_per_split` and the scheduler's arguments tune only the
schedule, and the `aux_` arguments only feed callables, so no function hands them on.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from flash_attn.core.arguments import window
from flash_attn.core.request import Request
from flash_attn_dist.errors import Problem

_COMPILED = "It is a CuTe DSL function, which would have to be compiled into the kernel."
_SPARSE = "The kernels take sparsity in another form."
_USE_BIAS = "pass the values as attn_bias to flash_attn.flash_attn_func, or use FlexAttention"
_USE_MASK = "pass block_mask=flash_attn.prepare_mask(...) to flash_attn.flash_attn_func"
_REFUSED = {
    "score_mod": (_COMPILED, _USE_BIAS),
    "score_mod_bwd": (_COMPILED, _USE_BIAS),
    "mask_mod": (_COMPILED, _USE_MASK),
    "block_sparse_tensors": (_SPARSE, _USE_MASK),
    "block_sparse_tensors_bwd": (_SPARSE, _USE_MASK),
    "gather_kv_indices": (_SPARSE, "list each sequence's keys in a page_table, with pages of 1"),
}


def refuse(**arguments: object) -> None:
    """Raise an error that names the first of these arguments that is given."""
    for name, value in arguments.items():
        if value is not None:
            cause, fix = _REFUSED[name]
            raise Problem(f"this flash-attn-4 does not support {name}", cause, fix=fix)


def new_request(
    qkv: Sequence[Tensor],
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int | None] | None,
    softcap: float | None,
    learnable_sink: Tensor | None,
    num_splits: int = 1,
    qv: Tensor | None = None,
) -> Request:
    """A request with no sequences or pages described yet."""
    q, k, v = qkv
    request = Request(q, k, v, softmax_scale, *_window(causal, window_size), softcap or 0.0)
    request.sinks, request.splits, request.blind_lse = learnable_sink, max(num_splits, 0), -math.inf
    request.qv = qv
    return request


def laid_out(lse: Tensor, qv: Tensor | None) -> Tensor:
    """Latent attention has the heads last in its LSE."""
    return lse if qv is None else lse.mT.contiguous()


def _window(causal: bool, window_size: Sequence[int | None] | None) -> tuple[int, int]:
    """Here None is unbounded, and so are both sides if their sum is negative."""
    given = (None, None) if window_size is None else window_size
    left, right = window(causal, [-1 if side is None else side for side in given])
    bounds = [side for side in (given[0], 0 if causal else given[1]) if side is not None]
    if len(bounds) == 2 and sum(bounds) < 0:
        return -1, 0 if causal else -1
    if any(side < 0 for side in bounds):
        raise Problem(
            f"window_size={tuple(given)} leaves out each query's own position, "
            "which is not supported",
            fix="use None, not -1, for a side that is unbounded",
        )
    return left, right
