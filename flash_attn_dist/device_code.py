"""The one rule for "this binary runs on this machine": planner, fetcher, loader and doctor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from flash_attn_dist.machine import Driver, Gpu, minimum_driver

OLDEST_SM = 75  # earlier GPUs are served by the triton and reference families
FIRST_PORTABLE_SM = 80  # sm_75 runs only the turing family
THOR = (101, 110)  # one GPU, which CUDA 13 renamed
_TEGRA = (87, 88, *THOR)  # these neither run nor lend cubins of another capability


def sm_of(target: str) -> int:
    return int(target.rstrip("af"))


def can_have(arch: str, sm: int) -> bool:
    """Whether a machine with this processor can have this GPU. A Tegra is part of an Arm chip."""
    return arch == "aarch64" or sm not in _TEGRA


def cubin_runs_on(target: str, sm: int) -> bool:
    """Whether a cubin for `target`, such as "80", "90a" or "100f", runs on this capability."""
    built = sm_of(target)
    if built == sm or (built in THOR and sm in THOR):
        return True
    if target.endswith("a") or built in _TEGRA or sm in _TEGRA:
        return False
    return built // 10 == sm // 10 and built < sm


def driver_objection(cuda_major: int, driver: Driver | None) -> str | None:
    """Why this driver cannot run anything from that CUDA major, if it cannot."""
    if driver is None or driver.cuda[0] >= cuda_major:
        return None
    needed = minimum_driver(cuda_major)
    return f"CUDA {cuda_major} code needs driver {needed} or later, and this machine has {driver}"


@dataclass(frozen=True)
class DeviceCode:
    """The GPU code in a library."""

    cuda: tuple[int, int]  # the release of the nvcc that made it
    cubins: tuple[str, ...]  # like "80" and "90a"
    ptx: int | None = None  # the oldest capability whose driver can compile every kernel

    def __str__(self) -> str:
        names = [f"sm_{target}" for target in self.cubins]
        return ", ".join([*names, f"compute_{self.ptx} PTX"] if self.ptx else names)

    def has_cubin_for(self, sm: int) -> bool:
        return any(cubin_runs_on(target, sm) for target in self.cubins)

    def objections(self, gpus: Iterable[Gpu], driver: Driver | None) -> list[str]:
        """Why this code cannot serve these GPUs; empty if it can.

        An unknown driver is taken to be new enough. GPUs before sm_75 need no library. One of
        sm_75 can use Triton, so it does not stand in the way of code for a later GPU beside it.
        """
        if too_old := driver_objection(self.cuda[0], driver):
            return [f"it holds {self}, but {too_old}"]
        native = dict.fromkeys(gpu for gpu in gpus if gpu.sm >= OLDEST_SM)
        later = [gpu for gpu in native if gpu.sm >= FIRST_PORTABLE_SM]
        return [reason for gpu in later or native if (reason := self._lacks_code(gpu, driver))]

    def _lacks_code(self, gpu: Gpu, driver: Driver | None) -> str | None:
        if self.has_cubin_for(gpu.sm):
            return None
        if self.ptx is None or self.ptx > gpu.sm:
            return f"it has no code for the {gpu}, only {self}"
        if driver is None or driver.cuda >= self.cuda:
            return None
        return (
            f"it has no cubin for the {gpu}, only {self}, and {driver} "
            f"cannot compile PTX from CUDA {self.cuda[0]}.{self.cuda[1]}"
        )
