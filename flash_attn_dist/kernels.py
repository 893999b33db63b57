"""Which kernels exist, which source makes each, and which build flag leaves it out."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace


class Code(enum.Enum):
    """The GPU code that a source is compiled to."""

    HOST = "host"  # none
    PORTABLE = "portable"  # every target, all from compute_80
    CHAINED = "chained"  # every target; from compute_90 for sm_90 and later, so launches can overlap
    HOPPER = "hopper"  # sm_90a alone


@dataclass(frozen=True)
class Unit:
    """One run of the compiler: `source` (under csrc) with `defines`."""

    name: str
    source: str
    code: Code
    defines: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Source:
    """A file that is compiled once for each element type and head size class."""

    path: str
    code: Code
    flags: tuple[str, ...] = ()  # any one of them leaves the file out
    elements: tuple[str, ...] = ("bf16", "fp16")
    dims: tuple[tuple[int, int], ...] = ((64, 64), (96, 96), (128, 128), (192, 192), (256, 256))
    modified_flags: tuple[str, ...] = ()  # all of them together leave out the "modified" variant


_ELEMENT_FLAGS = {"fp16": "FP16", "e4m3": "FP8"}
_HOPPER = _Source("", Code.HOPPER, dims=(*_Source.dims, (192, 128)), modified_flags=("SOFTCAP",))
_PORTABLE = _Source("", Code.PORTABLE, modified_flags=("SOFTCAP", "ALIBI", "DROPOUT"))
_SOURCES = (
    replace(_PORTABLE, path="portable/forward.cu"),
    replace(_PORTABLE, path="portable/backward.cu", flags=("BACKWARD",)),
)
_HOST_SOURCES = ("api", "validate", "device", "registry", "forward", "backward", "tensor_map")


def _instances(source: _Source, disabled: Set[str]) -> Iterator[Unit]:
    modified = not disabled >= set(source.modified_flags)
    for element in source.elements:
        for dim, value_dim in source.dims:
            flags = {*source.flags, _ELEMENT_FLAGS.get(element), f"HDIM{dim}"}
            size = f"d{dim}"
            if value_dim != dim:
                flags.add(f"HDIMDIFF{dim}")
                size += f"v{value_dim}"
            if flags.isdisjoint(disabled):
                name = f"{source.path.removesuffix('.cu').replace('/', '_')}_{element}_{size}"
                defines = (
                    f"FA_ELEMENT={element}",
                    f"FA_HEAD_DIM={dim}",
                    f"FA_VALUE_DIM={value_dim}",
                    f"FA_MODIFIED={modified:d}",
                )
                kernels = (name, f"{name}_modified") if modified else (name,)
                yield Unit(name, source.path, source.code, defines, kernels)


def _kernel_units(disabled: Set[str], hopper: bool) -> list[Unit]:
    sources = (source for source in _SOURCES if hopper or source.code is not Code.HOPPER)
    return [unit for source in sources for unit in _instances(source, disabled)]


def effective_flags(disabled: Set[str], hopper: bool) -> frozenset[str]:
    """Those of the FLASH_ATTENTION_DISABLE_ suffixes in `disabled` that leave out a kernel.

    The others save nothing, and their features stay. SM80 concerns targets, not kernels.
    """

    def saves(flag: str) -> bool:
        alone = _kernel_units({flag}, hopper) != _kernel_units(set(), hopper)
        together = set(_PORTABLE.modified_flags)
        return alone or (flag in together and disabled >= together)

    return frozenset(filter(saves, disabled))


def units(disabled: Set[str], hopper: bool) -> list[Unit]:
    """Everything to compile. `hopper` says whether sm_90a is among the targets."""
    flags = tuple(f"FA_DISABLE_{flag}" for flag in sorted(effective_flags(disabled, hopper)))
    host = [
        Unit(f"host_{name}", f"host/{name}.cpp", Code.HOST, flags if name == "registry" else ())
        for name in _HOST_SOURCES
    ]
    support = Unit("support", "support/support.cu", Code.CHAINED, kernels=("support",))
    return [*_kernel_units(disabled, hopper), support, *host]
