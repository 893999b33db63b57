"""A request as the structs of `csrc/include/flash_attn.h`, whose fields are all eight bytes."""

import ctypes
from struct import Struct, calcsize

import torch
from torch import Tensor

from flash_attn.backends.layout import ALIGNMENT, ROTARY_DTYPES, LayoutError, describe, stride_mask
from flash_attn.core.request import Backprop, Request, Sizes

VERSION = 1
ELEMENTS = {torch.float16: 0, torch.bfloat16: 1, torch.float8_e4m3fn: 2}
FAMILIES = {"auto": 0, "hopper": 1, "portable": 2, "portable-99k": 3}
OK, NEEDS_WORKSPACE, INVALID, NOT_BUILT, NO_CODE, CUDA_ERROR = range(6)

_TENSOR = "P3q"
_PROBLEM = "2q 10q 5P 3q 3dP Pq"  # from `family` to `alibi_batch_stride`
_ATTENTION = Struct(f"qP {_PROBLEM} {4 * _TENSOR} P")
_FORWARD_TAIL = Struct("Pdq PPqq PP")
_BACKWARD_TAIL = Struct(f"{4 * _TENSOR} PPq")
_APPEND = Struct(f"{2 * _TENSOR} qP PP5q P")
_DESCALES = Struct(3 * "Pqq")
# fa_forward_call again, with what lies between the stream and the addresses left as bytes.
_TEMPLATE = Struct(f"qP {calcsize(_PROBLEM)}s {4 * 'P24s'} P {_FORWARD_TAIL.size}s")


class Plan(ctypes.Structure):
    """fa_plan."""

    _fields_ = (
        ("workspace_bytes", ctypes.c_int64),
        ("family", ctypes.c_char_p),
        ("kernel", ctypes.c_char_p),
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _attention(
    request: Request, sizes: Sizes, family: int, out: Tensor, lse: Tensor | None
) -> bytes:
    q, slopes = request.q, request.alibi_slopes
    device, mask = q.get_device(), stride_mask(q)
    if (sizes.head_dim | sizes.value_dim) & mask:
        raise LayoutError
    return _ATTENTION.pack(
        device,
        torch._C._cuda_getCurrentRawStream(device),
        family,
        ELEMENTS[q.dtype],
        sizes.batch,
        sizes.heads,
        sizes.kv_heads,
        sizes.head_dim,
        sizes.value_dim,
        sizes.q_rows,
        sizes.k_rows,
        sizes.k_batches,
        sizes.max_q,
        sizes.max_k,
        _address(request.cu_seqlens_q),
        _address(request.cu_seqlens_k),
        _address(request.seqused_q),
        _address(request.seqused_k),
        _address(request.leftpad_k),
        request.window_left,
        request.window_right,
        request.chunk,
        sizes.scale,
        request.softcap,
        request.dropout,
        _address(request.rng_state) if request.dropout else 0,
        _address(slopes),
        0 if slopes is None or slopes.dim() == 1 else slopes.stride(0),
        *describe(q, mask),
        *describe(request.k, mask),
        *describe(request.v, mask),
        *describe(out, mask),
        _address(lse),
    )


def forward_call(
    request: Request, sizes: Sizes, family: int, out: Tensor, lse: Tensor | None
) -> tuple[bytes, object]:
    """fa_forward_call, and the host memory that it points to, which the caller must hold."""
    table = request.page_table
    append = None if request.k_new is None else _append(request)
    descales = _descales(request) if request.q.dtype is torch.float8_e4m3fn else None
    tail = _FORWARD_TAIL.pack(
        _address(request.sinks),
        request.blind_lse,
        max(request.splits, 0),
        _address(request.batch_index),
        _address(table),
        0 if table is None else table.stride(0),
        0 if table is None else table.shape[1],
        0 if append is None else ctypes.addressof(append),
        0 if descales is None else ctypes.addressof(descales),
    )
    return _attention(request, sizes, family, out, lse) + tail, (append, descales)


class Template:
    """An fa_forward_call, to be made again with other addresses on the stream of that time."""

    def __init__(self, call: bytes, held: object) -> None:
        self._parts, self._held = _TEMPLATE.unpack(call), held

    def fill(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> bytes:
        """The call for these tensors, which are laid out as the first ones were."""
        device, _, problem, _, q_steps, _, k_steps, _, v_steps, _, out_steps, _, tail = self._parts
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (q_at | k_at | v_at) % ALIGNMENT:
            raise LayoutError
        return _TEMPLATE.pack(
            device, torch._C._cuda_getCurrentRawStream(device), problem,
            q_at, q_steps, k_at, k_steps, v_at, v_steps, out.data_ptr(), out_steps,
            _address(lse), tail,
        )  # fmt: skip


def backward_call(
    request: Request, sizes: Sizes, family: int, backprop: Backprop, delta: Tensor
) -> bytes:
    """fa_backward_call."""
    mask = stride_mask(request.q)
    tail = _BACKWARD_TAIL.pack(
        *describe(backprop.dout, mask),
        *describe(backprop.dq, mask),
        *describe(backprop.dk, mask),
        *describe(backprop.dv, mask),
        _address(backprop.dlse),
        delta.data_ptr(),
        bool(request.deterministic),
    )
    return _attention(request, sizes, family, backprop.out, backprop.lse) + tail


def _append(request: Request) -> ctypes.Array[ctypes.c_char]:
    k, v, cos = request.k_new, request.v_new, request.rotary_cos
    assert k is not None and v is not None
    if cos is not None and cos.dtype not in ROTARY_DTYPES:
        raise LayoutError
    mask = stride_mask(k)
    packed = _APPEND.pack(
        *describe(k, mask),
        *describe(v, mask),
        k.shape[-3],
        _address(request.cu_seqlens_new),
        _address(cos),
        _address(request.rotary_sin),
        *((0, 0, 0) if cos is None else (ELEMENTS[cos.dtype], cos.shape[0], 2 * cos.shape[1])),
        bool(request.rotary_interleaved),
        request.rotary_moves_queries,
        0 if cos is None else _address(request.rotary_positions),
    )
    return ctypes.create_string_buffer(packed)


def _descales(request: Request) -> ctypes.Array[ctypes.c_char]:
    fields: list[int] = []
    for descale in (request.q_descale, request.k_descale, request.v_descale):
        fields += (0, 0, 0) if descale is None else (descale.data_ptr(), *descale.stride())
    return ctypes.create_string_buffer(_DESCALES.pack(*fields))
