"""The families of kernels: their sources, targets and sizes, and what each build flag removes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Code:
    """The GPUs that a source is compiled for."""

    # Each GPU's cubin comes from the newest of these virtual architectures that it has. One pass of
    # nvcc's front end, which is most of the time, serves all cubins of one.
    virtuals: tuple[int, ...]
    exclusive: bool = False  # no later GPU runs it, so it has no PTX
    suffix: str = ""  # "a" for instructions that only this architecture has

    def serves(self, sm: int) -> bool:
        return sm in self.virtuals if self.exclusive else sm >= min(self.virtuals)

    def virtual(self, sm: int) -> int:
        return max(virtual for virtual in self.virtuals if virtual <= sm)


PORTABLE = Code((80,))
PDL = Code((80, 90))  # compute_90 brings programmatic dependent launch
HOPPER = Code((90,), exclusive=True, suffix="a")
TURING = Code((75,))  # later GPUs get it too, so that they can check it
EVERY_GPU = Code((*TURING.virtuals, *PDL.virtuals))


@dataclass(frozen=True)
class Source:
    """FOLDER/NAME.cu, compiled once for each size, with every element type in one run.

    Parsing CuTe costs more than a kernel does, so finer units would lengthen the build.
    """

    name: str
    flags: tuple[str, ...] = ()  # each leaves the file out
    narrow_flag: str = ""  # leaves out its sizes up to 256
    modified: bool = True  # whether it has variants for modified scores
    fp8: tuple[int, ...] = ()  # the head sizes that have e4m3 too
    code: Code | None = None  # if not the family's
    sizes: tuple[tuple[int, int], ...] = ()  # if not the family's


@dataclass(frozen=True)
class Family:
    folder: str  # under csrc
    code: Code
    sizes: tuple[tuple[int, int], ...]  # classes of head size and value size
    modifiers: tuple[str, ...]  # flags that, all together, leave out the modified variants
    sources: tuple[Source, ...]
    elements: tuple[str, ...] = ("bf16", "fp16")
    hot: bool = False  # FLASH_ATTN_CHECK_KERNELS lets only its modified and biased variants spill
    biased: tuple[int, ...] = ()  # the head sizes that have variants for ALiBi and dropout alone


_SIZES = tuple((size, size) for size in (64, 96, 128, 192, 256))
_MASKED, _GENERAL = ((64, 64), (128, 128)), ((64, 64), (128, 128), (256, 256))
_WIDE, _LATENT, _ANY_SIZE = (512, 512), (64, 512), (0, 0)
_BACKWARD = Source("backward", flags=("BACKWARD",))
_unmodified = partial(Source, modified=False)  # their scores are plain, or modified at run time
_BIAS_FLAGS = ("ALIBI", "DROPOUT")  # both together leave out the biased variants
_ELEMENT_FLAGS = {"fp16": "FP16", "e4m3": "FP8"}

FAMILIES = (
    Family(
        folder="hopper",
        code=HOPPER,
        sizes=(*_SIZES, (192, 128)),
        modifiers=("SOFTCAP",),
        sources=(
            _BACKWARD,
            Source("forward", fp8=(64, 128, 256)),
            _unmodified("masked_backward", ("BACKWARD", "MASKS"), sizes=_MASKED),
            _unmodified("masked_forward", ("MASKS",), sizes=_MASKED),
            _unmodified("wide_backward", ("BACKWARD",), sizes=(_WIDE,)),
            _unmodified("wide_forward", sizes=(_WIDE, _LATENT)),
        ),
        hot=True,
        biased=(64, 96, 128),
    ),
    Family(
        folder="portable",
        code=PORTABLE,
        sizes=_SIZES,
        modifiers=("SOFTCAP", "ALIBI", "DROPOUT"),
        sources=(
            _BACKWARD,
            Source("forward"),
            _unmodified("decode", code=PDL),
            _unmodified("fp8_decode", ("FP8",), code=PDL, sizes=_GENERAL),
            _unmodified("general_backward", ("BACKWARD",), "MASKS", sizes=(*_GENERAL, _WIDE)),
            _unmodified("general_forward", (), "MASKS", sizes=(*_GENERAL, _WIDE, _LATENT)),
            _unmodified("bias_gradient", ("BACKWARD", "MASKS"), sizes=(_ANY_SIZE,)),
        ),
    ),
    Family(
        folder="turing",
        code=TURING,
        sizes=_SIZES[:3],
        modifiers=("SOFTCAP", "ALIBI", "DROPOUT"),
        sources=(_BACKWARD, Source("forward")),
        elements=("fp16",),
    ),
)


@dataclass(frozen=True)
class Variant:
    """What the kernels of a source are specialised on: Variant in csrc/shared/instances.cuh."""

    family: Family
    source: Source
    head_dim: int
    value_dim: int
    element: str
    modified: bool
    biased: bool = False

    @property
    def stem(self) -> str:
        return f"{self.family.folder}_{self.source.name}"

    @property
    def code(self) -> Code:
        return self.source.code or self.family.code

    @property
    def size(self) -> str:
        return f"d{self.head_dim}" + f"v{self.value_dim}" * (self.value_dim != self.head_dim)

    @property
    def name(self) -> str:
        scores = "_modified" * self.modified + "_biased" * self.biased
        return f"{self.stem}_{self.element}_{self.size}{scores}"

    def removed_by(self, disabled: Set[str]) -> list[str]:
        """Those of the FLASH_ATTENTION_DISABLE_ suffixes in `disabled` that leave it out."""
        flags = [*self.source.flags, _ELEMENT_FLAGS.get(self.element, ""), f"HDIM{self.head_dim}"]
        # Whoever needs no size 256 needs no wider one.
        flags += ["HDIM256", "HDIM512"] if self.value_dim > 256 else [self.source.narrow_flag]
        if self.value_dim != self.head_dim:
            flags.append(f"HDIMDIFF{self.head_dim}")
        if self.modified and disabled >= set(self.family.modifiers):
            flags += self.family.modifiers
        if self.biased and disabled >= set(_BIAS_FLAGS):
            flags += _BIAS_FLAGS
        return [flag for flag in dict.fromkeys(flags) if flag in disabled]


@dataclass(frozen=True)
class Unit:
    """One run of nvcc: `source` (under csrc) with `defines`."""

    name: str
    source: str
    code: Code
    defines: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()  # the names of its variants
    hot: bool = False


SUPPORT = Unit("support", "support/support.cu", EVERY_GPU, kernels=("support",))


def _variants_of(family: Family, source: Source) -> Iterator[Variant]:
    for head_dim, value_dim in source.sizes or family.sizes:
        fp8 = ["e4m3"] if head_dim == value_dim and head_dim in source.fp8 else []
        for element in (*family.elements, *fp8):
            for modified in (False, True) if source.modified else (False,):
                yield Variant(family, source, head_dim, value_dim, element, modified)
            if head_dim in family.biased and source.modified and element != "e4m3":
                yield Variant(family, source, head_dim, value_dim, element, False, biased=True)


def variants(targets: Collection[int]) -> list[Variant]:
    """All that a build for these GPUs has if no flag is set."""
    every = (v for f in FAMILIES for source in f.sources for v in _variants_of(f, source))
    return [variant for variant in every if any(map(variant.code.serves, targets))]


def effective_flags(disabled: Set[str], targets: Collection[int]) -> frozenset[str]:
    """Those of the flags that leave out a kernel.

    The others save nothing, and their features stay. SM80 concerns targets, not kernels.
    """
    return frozenset(flag for variant in variants(targets) for flag in variant.removed_by(disabled))


def _unit(name: str, kept: list[Variant]) -> Unit:
    first = kept[0]
    defines = (
        f"FA_HEAD_DIM={first.head_dim}",
        f"FA_VALUE_DIM={first.value_dim}",
        f"FA_MODIFIED={any(variant.modified for variant in kept):d}",
        f"FA_BIASED={any(variant.biased for variant in kept):d}",
        *dict.fromkeys(f"FA_WITH_{variant.element.upper()}" for variant in kept),
    )
    source = f"{first.family.folder}/{first.source.name}.cu"
    names = tuple(variant.name for variant in kept)
    return Unit(name, source, first.code, defines, names, first.family.hot)


def units(disabled: Set[str], targets: Collection[int]) -> list[Unit]:
    """Everything for nvcc to compile."""
    left = [variant for variant in variants(targets) if not variant.removed_by(disabled)]
    groups: dict[str, list[Variant]] = {}
    if any(variant.head_dim for variant in left):  # a kernel for any size only follows another
        for variant in left:
            groups.setdefault(f"{variant.stem}_{variant.size}", []).append(variant)
    return [*(_unit(name, kept) for name, kept in groups.items()), SUPPORT]
