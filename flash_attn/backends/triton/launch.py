"""Compiles a kernel once for each set of types and constants, and launches it.

Triton's own launcher would also compile anew whenever a number inside a tuple became 1 or a
multiple of 16, and `do_not_specialize` does not reach into tuples.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource, CompiledKernel

from flash_attn.backends.triton.gpu import INTERPRETER, Gpu
from flash_attn.backends.triton.kernels.memory import View
from flash_attn_dist.errors import Problem

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_Path = tuple[int, ...]  # of a value among the nested arguments


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[int, ...]
    warps: int
    stages: int

    def compile(self, gpu: Gpu) -> CompiledKernel:
        """Compile, with fewer stages if they overflow shared memory. The GPU need not be here."""
        source = self.source()
        for stages in range(self.stages, 0, -1):
            options = {"num_warps": self.warps, "num_stages": stages, "enable_fp_fusion": True}
            compiled = triton.compile(source, gpu.target, options)
            if compiled.metadata.shared <= gpu.shared_memory:
                return compiled
        raise Problem(
            f"the triton backend's {compiled.name} kernel needs {compiled.metadata.shared} bytes "
            f"of shared memory, but {gpu.target.arch} has {gpu.shared_memory}",
            fix="set FLASH_ATTN_BACKEND=reference",
        )

    def source(self) -> ASTSource:
        constants: dict[_Path, int | None] = {
            (index,): value for index, value in enumerate(self.constants, len(self.types))
        }
        hints = {}
        for path, owner, kind in _leaves(self.types):
            if kind == "constexpr":
                constants[path] = None
            elif isinstance(owner, View):
                hints[path] = [["tt.divisibility", 16 if kind.startswith("*") else 8]]
        types = (*self.types, *["constexpr"] * len(self.constants))
        signature = dict(zip(self.kernel.arg_names, types, strict=True))
        return ASTSource(self.kernel, signature, constants, hints)


class Launch(NamedTuple):
    """A kernel with its run-time arguments, and the compile-time ones that follow them."""

    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    constants: tuple[int, ...]
    warps: int = 4
    stages: int = 1

    def variant(self) -> Variant:
        types = _type_of(self.arguments)
        return Variant(self.kernel, types, self.constants, self.warps, self.stages)

    def run(self, gpu: Gpu, device: torch.device) -> None:
        if gpu is INTERPRETER:
            self.kernel[self.grid](*self.arguments, *self.constants)
            return
        with torch.cuda.device(device):
            compiled = _compiled(self.variant(), gpu, device)
            compiled[self.grid](*self.arguments, *self.constants)


@cache
def _compiled(variant: Variant, gpu: Gpu, _device: torch.device) -> CompiledKernel:
    """One for each device, since it stays loaded on the one where it first runs."""
    return variant.compile(gpu)


def _type_of(value: Any) -> Any:
    if type(value) is int:
        return "i32" if value < 2**31 else "i64"
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_type_of, value))
    if isinstance(value, Tensor):
        return _POINTER_TYPES[value.dtype]
    return "constexpr" if value is None else "fp32"


def _leaves(types: tuple[Any, ...], path: _Path = ()) -> Iterator[tuple[_Path, Any, str]]:
    for index, kind in enumerate(types):
        if isinstance(kind, tuple):
            yield from _leaves(kind, (*path, index))
        else:
            yield (*path, index), types, kind
