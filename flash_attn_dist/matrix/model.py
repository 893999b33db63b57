"""What a release builds (wheels), and the torch builds beside which they are checked (cells)."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flash_attn_dist import VERSION
from flash_attn_dist.fingerprint import digest_contents
from flash_attn_dist.formats.systems import System
from flash_attn_dist.formats.wheel import build_tag

ROCM = "rocm"
LOCAL = "local"  # the wheel for one machine, which no matrix lists
AXES = ("torch", "cuda", "python", "os")
PYPI = "https://pypi.org/simple"


@dataclass(frozen=True)
class WheelSpec:
    name: str
    system: System | None = None  # None for the pure wheel, which has no library
    serves: tuple[str, ...] = ()
    nvcc: str | None = None  # None takes the toolkit that a source build would
    archs: tuple[int, ...] = ()
    disable: frozenset[str] = frozenset()
    experimental: bool = False
    tested: str = ""  # a remark for the matrix's own table, which no release repeats

    @property
    def cuda_major(self) -> str:
        return (self.nvcc or "").partition(".")[0]

    @property
    def index(self) -> str:
        return f"cu{self.cuda_major}" if self.system else ROCM

    @property
    def file(self) -> str:
        if self.system is None:
            return f"flash_attn-{VERSION}-py3-none-any.whl"
        build = build_tag(int(self.cuda_major))
        return f"flash_attn-{VERSION}-{build}-py3-none-{self.system.tag}.whl"

    @property
    def gpu_code(self) -> str:
        """The name of its GPU code. Wheels that differ only in their system share it."""
        choice = repr((self.archs, sorted(self.disable))).encode()
        return f"nvcc{self.nvcc}-{digest_contents({'': choice})[:6]}" if self.system else ""

    def covers(self, cuda: str, os: str) -> bool:
        return (self.system is None or self.system.name == os) and selects(self.serves, cuda)


@dataclass(frozen=True)
class TorchBuild:
    torch: str
    cuda: str  # "12.6" or "rocm7.2"
    python: str  # "3.13", or "3.13t" for free-threading
    os: str

    @property
    def build(self) -> str:
        """PyTorch's name for its CUDA: "cu126" or "rocm7.2"."""
        return self.cuda if self.cuda.startswith(ROCM) else "cu" + self.cuda.replace(".", "")

    def names(self, axis: str) -> tuple[str, ...]:
        """What an exclusion may call its value on this axis."""
        return selectors_of(self.cuda) if axis == "cuda" else (getattr(self, axis),)

    def __str__(self) -> str:
        return f"torch {self.torch}+{self.build}, Python {self.python}, {self.os}"


@dataclass(frozen=True)
class Cell(TorchBuild):
    """A torch build, with the wheel that serves it."""

    wheel: str
    experimental: bool = False  # a failure here does not hold the wheel back

    @property
    def torch_build(self) -> TorchBuild:
        return TorchBuild(self.torch, self.cuda, self.python, self.os)


@dataclass(frozen=True)
class Exclusion:
    keys: tuple[tuple[str, tuple[str, ...]], ...]  # an axis, and the names that match on it
    reason: str
    deliberate: bool = False  # it holds even for builds that PyTorch publishes

    def matches(self, build: TorchBuild) -> bool:
        return all(not set(names).isdisjoint(build.names(axis)) for axis, names in self.keys)


@dataclass(frozen=True)
class Matrix:
    wheels: tuple[WheelSpec, ...]
    cells: tuple[Cell, ...]
    runners: Mapping[str, str]  # by system
    url: str | None = None
    repository: str | None = None
    torch_index: str | None = None
    gpu_runner: str | None = None
    versions: tuple[str, ...] = ()  # under which the release is offered besides its own
    pypi_index: str = PYPI
    exclusions: tuple[Exclusion, ...] = ()
    excluded: tuple[TorchBuild, ...] = ()

    def wheel(self, name: str) -> WheelSpec:
        return next(spec for spec in self.wheels if spec.name == name)

    def summary(self) -> str:
        """All that a release's files depend on, whatever the file's order and spelling."""
        wheels = [(s.name, s.file, s.gpu_code, s.experimental) for s in self.wheels]
        cells = [(str(cell), cell.wheel) for cell in self.cells]
        return repr((sorted(wheels), sorted(cells), sorted(self.versions)))


def selectors_of(cuda: str) -> tuple[str, str]:
    """The two names that select a build: its own, and "12" or "rocm"."""
    return cuda, ROCM if cuda.startswith(ROCM) else cuda.partition(".")[0]


def selects(selectors: Iterable[str], cuda: str) -> bool:
    return not set(selectors).isdisjoint(selectors_of(cuda))


def natural_order(value: object) -> str:
    """A sort key under which 2.9 comes before 2.10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(4), str(value))
