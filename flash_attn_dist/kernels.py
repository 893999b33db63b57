"""Which kernels exist, which source makes each, and which build flag leaves it out."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Set
from dataclasses import dataclass


class Code(enum.Enum):
    """The GPU code that a source is compiled to."""

    HOST = "host"  # none
    PORTABLE = "portable"  # every target, all from compute_80
    PDL = "pdl"  # every target; sm_90 and later from compute_90, for programmatic dependent launch
    HOPPER = "hopper"  # sm_90a alone


@dataclass(frozen=True)
class Unit:
    """One run of the compiler: `source` (under csrc) with `defines`."""

    name: str
    source: str
    code: Code
    defines: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()


_HEAD_SIZES = (64, 96, 128, 192, 256)
_FP8_HEAD_SIZES = (64, 128, 256)
_ELEMENT_FLAGS = {"bf16": None, "fp16": "FP16", "e4m3": "FP8"}
_MODIFIER_FLAGS = frozenset({"SOFTCAP", "ALIBI", "DROPOUT"})


@dataclass(frozen=True)
class _Source:
    """A file that is compiled once for each head size class, with every element type in one run.

    Parsing CuTe costs more than a kernel does, so finer units would lengthen the build.
    """

    path: str
    code: Code
    flag: str | None = None  # leaves the file out
    modifiers: frozenset[str] = frozenset()  # all together leave out the "modified" variant
    fp8: bool = False

    def sizes(self) -> list[tuple[int, int]]:
        narrow_value = [(192, 128)] if self.code is Code.HOPPER else []
        return [(size, size) for size in _HEAD_SIZES] + narrow_value

    def elements(self, size: int) -> list[str]:
        return ["bf16", "fp16", *(["e4m3"] if self.fp8 and size in _FP8_HEAD_SIZES else [])]


_SOURCES = (
    _Source("portable/backward.cu", Code.PORTABLE, "BACKWARD", _MODIFIER_FLAGS),
    _Source("hopper/backward.cu", Code.HOPPER, "BACKWARD", frozenset({"SOFTCAP"})),
    _Source("hopper/forward.cu", Code.HOPPER, modifiers=frozenset({"SOFTCAP"}), fp8=True),
    _Source("portable/forward.cu", Code.PORTABLE, modifiers=_MODIFIER_FLAGS),
    _Source("portable/decode.cu", Code.PDL),
)
_HOST_SOURCES = (
    "api",
    "backward",
    "device",
    "forward",
    "pass",
    "registry",
    "tensor_map",
    "validate",
)


def _instances(source: _Source, disabled: Set[str]) -> Iterator[Unit]:
    modified = not disabled >= source.modifiers
    stem = source.path.removesuffix(".cu").replace("/", "_")
    for dim, value_dim in source.sizes():
        narrow = value_dim != dim
        if {source.flag, f"HDIM{dim}", f"HDIMDIFF{dim}" if narrow else None} & disabled:
            continue
        size = f"d{dim}v{value_dim}" if narrow else f"d{dim}"
        elements = [e for e in source.elements(dim) if _ELEMENT_FLAGS[e] not in disabled]
        defines = (
            f"FA_HEAD_DIM={dim}",
            f"FA_VALUE_DIM={value_dim}",
            f"FA_MODIFIED={modified:d}",
            *(f"FA_WITH_{element.upper()}" for element in elements),
        )
        variants = ("", "_modified") if modified else ("",)
        kernels = tuple(f"{stem}_{e}_{size}{variant}" for e in elements for variant in variants)
        yield Unit(f"{stem}_{size}", source.path, source.code, defines, kernels)


def _kernel_units(disabled: Set[str], hopper: bool) -> list[Unit]:
    sources = (source for source in _SOURCES if hopper or source.code is not Code.HOPPER)
    return [unit for source in sources for unit in _instances(source, disabled)]


def effective_flags(disabled: Set[str], hopper: bool) -> frozenset[str]:
    """Those of the FLASH_ATTENTION_DISABLE_ suffixes in `disabled` that leave out a kernel.

    The others save nothing, and their features stay. SM80 concerns targets, not kernels.
    """
    everything = _kernel_units(set(), hopper)
    alone = {flag for flag in disabled if _kernel_units({flag}, hopper) != everything}
    return frozenset(alone | (_MODIFIER_FLAGS if disabled >= _MODIFIER_FLAGS else set()))


def units(disabled: Set[str], hopper: bool) -> list[Unit]:
    """Everything to compile, slowest first. `hopper` says whether sm_90a is among the targets."""
    left_out = "".join(f"{flag}_" for flag in sorted(effective_flags(disabled, hopper)))
    defines = {"registry": (f"FA_DISABLED=_{left_out}",)}
    host = [
        Unit(f"host_{name}", f"host/{name}.cpp", Code.HOST, defines.get(name, ()))
        for name in _HOST_SOURCES
    ]
    support = Unit("support", "support/support.cu", Code.PDL, kernels=("support",))
    return [*_kernel_units(disabled, hopper), support, *host]
