"""Serves float16 on sm_75: the native Turing kernels where they can, or else another family."""

from collections.abc import Callable

import torch
from torch import Tensor

from flash_attn.backends import reference
from flash_attn.backends.interface import COMMON_FIELDS, Backend, Features, Replay
from flash_attn.core.request import Backprop, Request, Sizes

_KERNELS = Features(
    "turing",
    handles=COMMON_FIELDS,
    dtypes=(torch.float16,),
    fp8_cache=False,
    max_head_dim=128,
    alternative="triton",
)


class Turing:
    """See `Backend`. `fallback` is told what the kernels lack, and returns who serves that."""

    FEATURES = reference.FEATURES

    def __init__(self, native: Backend, fallback: Callable[[str], Backend]) -> None:
        self._native, self._fallback = native, fallback

    def forward(
        self, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
    ) -> Replay | None:
        return self._backend(request, sizes).forward(request, sizes, out, lse)

    def backward(
        self, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
    ) -> Replay | None:
        return self._backend(request, sizes).backward(request, sizes, backprop, delta)

    def _backend(self, request: Request, sizes: Sizes) -> Backend:
        missing = _KERNELS.lacks(request, sizes)
        if missing is None:
            return self._native
        backend = self._fallback(missing)
        backend.FEATURES.check(request, sizes)
        return backend
