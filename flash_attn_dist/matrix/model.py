"""What a release builds (wheels), and the combinations that they serve (cells)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flash_attn_dist import VERSION
from flash_attn_dist.formats.systems import System
from flash_attn_dist.formats.wheel import build_tag

ROCM = "rocm"
LOCAL = "local"  # the wheel for one machine, which no matrix lists


@dataclass(frozen=True)
class WheelSpec:
    name: str
    system: System | None = None  # None for the pure wheel, which has no library
    serves: tuple[str, ...] = ()
    nvcc: str | None = None  # None takes the toolkit that a source build would
    archs: tuple[int, ...] = ()
    disable: frozenset[str] = frozenset()
    experimental: bool = False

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

    def covers(self, cuda: str, os: str) -> bool:
        return (self.system is None or self.system.name == os) and selects(self.serves, cuda)


@dataclass(frozen=True)
class Cell:
    torch: str
    cuda: str  # torch's build: "12.6" or "rocm7.2"
    python: str  # "3.13", or "3.13t" for free-threading
    os: str
    wheel: str

    @property
    def build(self) -> str:
        """PyTorch's name for it: "cu126" or "rocm7.2"."""
        return self.cuda if self.cuda.startswith(ROCM) else "cu" + self.cuda.replace(".", "")

    def __str__(self) -> str:
        return f"torch {self.torch}+{self.build}, Python {self.python}, {self.os}"


@dataclass(frozen=True)
class Matrix:
    wheels: tuple[WheelSpec, ...]
    cells: tuple[Cell, ...]
    runners: Mapping[str, str]  # by system
    url: str | None = None
    torch_index: str | None = None
    gpu_runner: str | None = None

    def wheel(self, name: str) -> WheelSpec:
        return next(spec for spec in self.wheels if spec.name == name)


def families(cuda: str) -> tuple[str, str]:
    """The two names that select a build: its own, and "12" or "rocm"."""
    return cuda, ROCM if cuda.startswith(ROCM) else cuda.partition(".")[0]


def selects(selectors: Iterable[str], cuda: str) -> bool:
    return not set(selectors).isdisjoint(families(cuda))
