"""Makes flash_attn take CPU tensors for a GPU's, and send their calls to the stand-in driver.

It imports only torch and flash_attn, so a release can run it in each of its cells.
"""

import ctypes
import math
import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from flash_attn.backends import selection
from flash_attn.backends.native import loader
from flash_attn.core import torch_compat
from flash_attn.dispatch import execute

STREAM = 0x7FFF_0000_5EED  # wider than the 32 bits of a `long` on Windows
CUDA = torch.device("cuda", 0)


class Emulator:
    """One GPU. Without `ptx` it only logs launches. Without `library` it uses the installed one."""

    def __init__(self, driver, gpu, ptx=None, library=None):
        torch.cuda.is_available()  # so that torch's own runtime does not meet the stand-in
        self.gpu, self.library, self.executes = gpu, library, ptx is not None
        self.driver = ctypes.CDLL(str(driver))
        self.driver.stand_in_events.restype = ctypes.c_char_p
        self.driver.stand_in_command(gpu.command(any_cubin=True).encode())
        if self.executes:
            self.driver.stand_in_use_ptx(os.fsencode(ptx))
        self.launches = []  # the words of each one's line in the driver's log

    @contextmanager
    def installed(self, seed=0):
        """The seed decides the order of blocks and warps, and the delays of copies."""
        major, minor = divmod(self.gpu.sm, 10)
        facts = SimpleNamespace(name="stand-in", major=major, minor=minor)
        load, data_ptr = loader.load, torch.Tensor.data_ptr
        changes = [
            (execute, "select", lambda device, dtype: selection.select(CUDA, dtype)),
            (loader, "load", lambda path: _Watched(load(path), self._end_call)),
            (torch_compat, "current_stream", lambda device: STREAM),
            (torch.cuda, "get_device_properties", lambda device=None: facts),
            (torch.Tensor, "get_device", lambda tensor: 0),
            (torch_compat, "_current_gpu", lambda: 0),
            (torch_compat, "_empty_on_current_gpu", _workspace),
        ]
        if self.library:
            changes += [(loader, "find_library", lambda *_: SimpleNamespace(path=self.library))]
        if self.executes:
            changes += [(torch.Tensor, "data_ptr", lambda x: self._allow(x, data_ptr(x)))]
            self.driver.stand_in_seed(ctypes.c_uint32(seed))
        with ExitStack() as stack:
            stack.callback(_forget_choices)
            for owner, name, replacement in changes:
                stack.enter_context(patch.object(owner, name, replacement))
            _forget_choices()
            yield self

    def _allow(self, tensor, address):
        """Kernels may touch the tensors whose addresses were taken since the last launches."""
        if tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            span = address, (last + 1) * tensor.element_size()
            self.driver.stand_in_allow(*map(ctypes.c_uint64, span))
        return address

    def _end_call(self):
        events = map(str.split, self.driver.stand_in_events().decode().splitlines())
        launches = [event[1:] for event in events if event[0] == "launch"]
        self.launches += launches
        if launches and self.executes:
            self.driver.stand_in_forbid_all()


class _Watched:
    """A library that calls `after` when any of its functions has returned."""

    def __init__(self, library, after):
        self._library, self._after = library, after

    def __getattr__(self, name):
        def call(*arguments):
            result = function(*arguments)
            self._after()
            return result

        function = getattr(self._library, name)
        return call


def _workspace(shape, _strides, dtype):
    """Aligned as CUDA's memory is, and full of NaN."""
    size = math.prod(shape)
    room = torch.full((size + 256,), 0xFF, dtype=dtype)
    return room[-room.untyped_storage().data_ptr() % 256 :][:size]


def _forget_choices():
    loader.library_for.cache_clear()
    selection.reset()
