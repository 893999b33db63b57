"""Hands each pass to cuDNN or to the GPU's usual family."""

import os
from collections.abc import Callable, Hashable
from functools import cache, partial

import torch
from torch import Tensor

from flash_attn.backends.cudnn import dense, packed
from flash_attn.backends.cudnn.choice import LEAST_ROWS, Direction, Way, choose
from flash_attn.backends.cudnn.mending import Refused
from flash_attn.backends.interface import Backend, Replay
from flash_attn.backends.native import Native
from flash_attn.core.request import Backprop, Request, Sizes
from flash_attn_dist.cudnn_versions import Versions, installed_frontend

# Kinds of call for which cuDNN made no plan. PyTorch keeps an empty one, and would crash on it.
_refused: set[Hashable] = set()


@cache
def installed_versions() -> Versions:
    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError:  # the library on the loader's path is older than torch's own
        cudnn = None
    return Versions(str(torch.__version__), cudnn, installed_frontend())


class Cudnn:
    """See `Backend`. `usual` serves the other calls, and `mender` follows cuDNN's.

    `warn` is told why cuDNN has not served a call that was chosen for it.
    """

    FEATURES = Native.FEATURES

    def __init__(self, usual: Backend, mender: Backend, warn: Callable[[str], None]) -> None:
        self._usual, self._mender, self._warn = usual, mender, warn

    def forward(
        self, request: Request, sizes: Sizes, out: Tensor, lse: Tensor | None
    ) -> Replay | None:
        if way := self._choose(request, sizes, "forward"):
            run = dense.forward if way is Way.DENSE else packed.forward
            try:
                return run(self._mender, request, sizes, out, lse)
            except Refused as refusal:
                self._give_up(request, "forward", refusal)
        replay = self._usual.forward(request, sizes, out, lse)
        # A replay for other lengths of keys would skip the choice, so only the call is passed on.
        return partial(replay) if replay and sizes.q_rows >= LEAST_ROWS else replay

    def backward(
        self, request: Request, sizes: Sizes, backprop: Backprop, delta: Tensor
    ) -> Replay | None:
        way = self._choose(request, sizes, "backward") if backprop.dlse is None else None
        if way:
            run = dense.backward if way is Way.DENSE else packed.backward
            try:
                return run(self._mender, request, sizes, backprop, delta)
            except Refused as refusal:
                self._give_up(request, "backward", refusal)
        return self._usual.backward(request, sizes, backprop, delta)

    def _choose(self, request: Request, sizes: Sizes, direction: Direction) -> Way | None:
        way = choose(request, sizes, direction, installed_versions())
        # With this setting of PyTorch's, its backward pass reads the LSE in another layout.
        if way is Way.DENSE and os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1":
            return None
        return None if way and _kind(request, direction) in _refused else way

    def _give_up(self, request: Request, direction: Direction, refusal: Refused) -> None:
        _refused.add(_kind(request, direction))
        self._warn(
            f"cuDNN failed ({refusal}); using flash-attn's own kernels for such calls "
            "(FLASH_ATTN_BACKEND=portable does so for all)"
        )


def _kind(r: Request, direction: Direction) -> Hashable:
    """Without lengths, or each new one would try again."""
    heads = r.q.shape[-2:], r.k.shape[-2:], r.v.shape[-2:]
    return direction, r.q.device, r.q.dtype, heads, r.q.dim(), r.window_left, r.window_right
