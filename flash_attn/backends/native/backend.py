"""Calls the library: describe, launch, and turn a failed status into an error with its remedy."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_int64, c_void_p
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from flash_attn.backends import precision, record
from flash_attn.backends.interface import COMMON_FIELDS, Features, Replay, Unsupported
from flash_attn.backends.layout import LayoutError
from flash_attn.backends.native import abi, calls, loader
from flash_attn.backends.staging import Staging, should_keep_cache
from flash_attn.core import torch_compat
from flash_attn.core.request import (
    BACKWARD_OPERANDS,
    DESCALE_FIELDS,
    FORWARD_OPERANDS,
    INDEX_FIELDS,
    MASK_FIELDS,
    Backprop,
    Operands,
    Request,
    Sizes,
    backprop_tensors,
    operands_of,
)
from flash_attn_dist import remedies
from flash_attn_dist.errors import Problem

_Direction = Literal["forward", "backward"]
_Workspace = tuple[Callable[[], Tensor], c_int64]  # its allocator and its bytes
_NONE = c_int64(0)


class Native:
    """One family of the library's kernels on one GPU. See `Backend`."""

    # What the C interface can express. The library refuses what a family or a build lacks.
    FEATURES = Features(
        "native CUDA",
        handles=(*COMMON_FIELDS, *MASK_FIELDS, *INDEX_FIELDS, *DESCALE_FIELDS, "bias", "qv"),
        dtypes=(torch.float16, torch.bfloat16, torch.float8_e4m3fn),
        fp8_cache=True,
        max_head_dim=512,
        alternative="triton",
    )

    def __init__(self, device: torch.device, family: str) -> None:
        self._device, self._family = device, abi.FAMILIES[family]

    def forward(
        self, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
    ) -> Replay | None:
        with suppress(LayoutError):
            return self._forward(request, sizes, out, lse)
        # Not every family, build and feature has a kernel for an unaligned cache.
        with suppress(Problem):
            if should_keep_cache(request, sizes):
                self._staged_forward(request, sizes, out, lse, keeps_cache=True)
                return None
        self._staged_forward(request, sizes, out, lse, keeps_cache=False)
        return None

    def backward(
        self, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
    ) -> Replay | None:
        try:
            return self._backward(request, sizes, backprop, delta)
        except LayoutError:
            staging = Staging(request, sizes)
        self._backward(staging.request, staging.sizes, staging.backprop(backprop), delta)
        staging.write_back()
        return None

    def _staged_forward(
        self, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None, keeps_cache: bool
    ) -> None:
        staging = Staging(request, sizes, keeps_cache)
        self._forward(staging.request, staging.sizes, staging.output(out), lse, keeps_cache)
        staging.write_back()

    def _forward(
        self,
        request: Request,
        sizes: Sizes,
        out: Tensor,
        lse: Tensor | None,
        unaligned: bool = False,
    ) -> Replay:
        operands = operands_of(request, FORWARD_OPERANDS, out, lse)
        call = calls.forward_call(request, sizes, self._family, operands, unaligned)
        return self._launch("forward", call, operands)

    def _backward(
        self, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
    ) -> Replay:
        wanted = delta if backprop.wants_delta else None
        operands = operands_of(request, BACKWARD_OPERANDS, *backprop_tensors(backprop), wanted)
        call = calls.backward_call(request, sizes, self._family, operands)
        return self._launch("backward", call, operands)

    def _launch(
        self, direction: _Direction, call: calls.Call, operands: calls.NamedOperands
    ) -> Replay:
        launch = _Launcher(self._device, direction, call)
        if not launch(tuple(operands.values())):
            raise LayoutError
        return launch


class _Launcher:
    """One call of fa_forward or fa_backward. Declaring `argtypes` would double its cost."""

    def __init__(self, device: torch.device, direction: _Direction, call: calls.Call) -> None:
        self._device, self._direction, self._call = device, direction, call
        self._library = loader.library_for(device)
        self._entry = getattr(self._library, f"fa_{direction}")
        self._workspace: _Workspace | None = None  # most calls need none, so the first try has none
        self._may_round = direction == "forward" and precision.requested_precision() == "int8"

    def stretched(
        self, rows: int, k_strides: tuple[int, ...], v_strides: tuple[int, ...]
    ) -> Replay | None:
        """See `Stretchable`."""
        words = self._call.with_keys(rows, k_strides, v_strides)
        return None if words is None else partial(self.__call__, template=words)

    def __call__(self, operands: Operands, template: "array[int] | None" = None) -> bool:
        """See `Replay`."""
        words = self._call.fill(template or self._call.words, operands)
        if words is None:
            return False
        if self._may_round and precision.allows_int8():
            words[calls.ALLOW_INT8_WORD] = 1
        struct = words.tobytes()  # which ctypes passes fastest; its links still lead into `words`
        space = self._workspace
        status = self._with_workspace(struct, space) if space else self._entry(struct, None, _NONE)
        if status == abi.NEEDS_WORKSPACE:
            size = self._plan(struct).workspace_bytes
            new = torch_compat.quick_allocator((size,), (1,), torch.uint8, self._device)
            self._workspace = space = new, c_int64(size)
            status = self._with_workspace(struct, space)
        if status:
            raise self._problem(status)
        if record.recordings:
            plan = self._plan(struct)
            record.note(record.Kernel(plan.family.decode(), self._direction, plan.kernel.decode()))
        return True

    def _with_workspace(self, struct: bytes, space: _Workspace) -> int:
        new, size = space
        workspace = new()
        status: int = self._entry(struct, c_void_p(workspace.data_ptr()), size)
        return status

    def _plan(self, struct: bytes) -> abi.Plan:
        plan = abi.Plan()
        if status := getattr(self._library, f"fa_plan_{self._direction}")(struct, byref(plan)):
            raise self._problem(status)
        return plan

    def _problem(self, status: int) -> Problem:
        message, fix = self._library.fa_last_error().decode(errors="replace"), ""
        if status == abi.NOT_BUILT:
            fix = f"unset that flag; then, {remedies.rebuild()}"
        elif status == abi.NO_CODE:
            rebuild = remedies.rebuild(f"FLASH_ATTN_CUDA_ARCHS={loader.gpu_of(self._device).sm}")
            fix = f"run `{remedies.FETCH}`; or, {rebuild}"
        return (Unsupported if status == abi.UNSUPPORTED else Problem)(message, fix=fix)
