"""Calls the library: pack, launch, and turn a failed status into an error with its remedy."""

from ctypes import byref, c_int64, c_void_p
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from flash_attn.backends import record
from flash_attn.backends.layout import LayoutError
from flash_attn.backends.native import abi, loader
from flash_attn.backends.staging import Staging
from flash_attn.core.request import Backprop, Request, Sizes
from flash_attn.dispatch.repeats import Launch
from flash_attn_dist import remedies
from flash_attn_dist.errors import Problem

_NO_BYTES = c_int64(0)


class Native:
    """One family of the library's kernels on one GPU."""

    def __init__(self, device: torch.device, family: str) -> None:
        self._family = abi.FAMILIES[family]
        self._forward = _Entry(device, "forward")
        self._backward = _Entry(device, "backward")

    def forward(
        self, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
    ) -> Launch | None:
        """See `Backend`."""
        try:
            call, held = abi.forward_call(request, sizes, self._family, out, lse)
        except LayoutError:
            staging = Staging(request, sizes)
            out = staging.output(out)
            call, held = abi.forward_call(staging.request, staging.sizes, self._family, out, lse)
            self._forward.launch(call)
            staging.write_back()
            return None
        self._forward.launch(call)
        return partial(self._again, abi.Template(call, held))

    def _again(
        self,
        template: abi.Template,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor | None,
    ) -> bool:
        try:
            self._forward.launch(template.fill(q, k, v, out, lse))
        except LayoutError:
            return False
        return True

    def backward(self, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor) -> None:
        """See `Backend`."""
        try:
            call = abi.backward_call(request, sizes, self._family, backprop, delta)
        except LayoutError:
            staging = Staging(request, sizes)
            backprop = staging.backprop(backprop)
            call = abi.backward_call(staging.request, staging.sizes, self._family, backprop, delta)
            self._backward.launch(call)
            staging.write_back()
        else:
            self._backward.launch(call)


class _Entry:
    """fa_forward or fa_backward, with its plan. Declaring `argtypes` would double a call's cost."""

    def __init__(self, device: torch.device, direction: Literal["forward", "backward"]) -> None:
        self._device, self._direction = device, direction
        self._library = loader.library_for(device)
        self._run = getattr(self._library, f"fa_{direction}")
        self._ask = getattr(self._library, f"fa_plan_{direction}")

    def launch(self, call: bytes) -> None:
        # Most calls need no workspace, so trying without one is cheaper than asking first.
        status = self._run(call, None, _NO_BYTES)
        if status == abi.NEEDS_WORKSPACE:
            size = self._plan(call).workspace_bytes
            workspace = torch.empty(size, dtype=torch.uint8, device=self._device)
            status = self._run(call, c_void_p(workspace.data_ptr()), c_int64(size))
        if status:
            raise self._problem(status)
        if record.recordings:
            plan = self._plan(call)
            record.note(record.Kernel(plan.family.decode(), self._direction, plan.kernel.decode()))

    def _plan(self, call: bytes) -> abi.Plan:
        plan = abi.Plan()
        if status := self._ask(call, byref(plan)):
            raise self._problem(status)
        return plan

    def _problem(self, status: int) -> Problem:
        message, fix = self._library.fa_last_error().decode(errors="replace"), ""
        if status == abi.NOT_BUILT:
            fix = f"unset that flag; then, {remedies.rebuild()}"
        elif status == abi.NO_CODE:
            rebuild = remedies.rebuild(f"FLASH_ATTN_CUDA_ARCHS={loader.gpu_of(self._device).sm}")
            fix = f"run `{remedies.FETCH}`; or, {rebuild}"
        return Problem(message, fix=fix)
