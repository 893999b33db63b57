"""Turns targets into nvcc's -gencode values."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from flash_attn_dist.build.targets import FIRST_NVCC, HOPPER
from flash_attn_dist.device_code import OLDEST_SM, cubin_runs_on
from flash_attn_dist.kernels import Code


def cubin_for(sm: int, known: Set[int], present: bool) -> int | None:
    """The best target among those an nvcc knows whose cubin runs on `sm`.

    A capability that neither exists here nor was ever released is a typo, and gets none.
    """
    if sm in known:
        return sm
    usable = (target for target in known if target >= OLDEST_SM and cubin_runs_on(str(target), sm))
    return max(usable, default=None) if present or sm in FIRST_NVCC else None


@dataclass(frozen=True)
class Gencode:
    cubins: tuple[int, ...]
    with_ptx: bool = True

    @property
    def hopper(self) -> bool:
        return HOPPER in self.cubins

    @property
    def cubin_names(self) -> tuple[str, ...]:
        return (*map(str, self.cubins), *(["90a"] if self.hopper else []))

    @property
    def ptx(self) -> int | None:
        """The oldest capability for which every kind of code has PTX."""
        return _virtual(Code.CHAINED, min(self.cubins)) if self.with_ptx else None

    def values(self, code: Code) -> list[str]:
        """One front-end pass, which is most of the time, serves all cubins of a virtual target."""
        if code is Code.HOST:
            return []
        if code is Code.HOPPER:
            return ["arch=compute_90a,code=sm_90a"]
        cubins = [f"arch=compute_{_virtual(code, sm)},code=sm_{sm}" for sm in self.cubins]
        virtuals = sorted({_virtual(code, sm) for sm in self.cubins}) if self.with_ptx else []
        return [*cubins, *(f"arch=compute_{sm},code=compute_{sm}" for sm in virtuals)]

    def all_values(self) -> list[str]:
        codes = (code for code in Code if self.hopper or code is not Code.HOPPER)
        return list(dict.fromkeys(value for code in codes for value in self.values(code)))


def _virtual(code: Code, sm: int) -> int:
    return HOPPER if code is Code.CHAINED and sm >= HOPPER else OLDEST_SM
