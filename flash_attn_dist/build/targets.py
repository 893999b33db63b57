"""GPU targets: how people write them, which nvcc knows them, and their -gencode values."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass

from flash_attn_dist.device_code import OLDEST_SM, cubin_runs_on
from flash_attn_dist.kernels import PORTABLE, Code, units

HOPPER = 90
# The fewest cubins that cover every GPU from Turing on. Tegra boards (87, 110) need their own.
RELEASE_TARGETS = (75, 80, 87, 90, 100, 110, 120)

# The first nvcc for each capability. Only advice and the spelling check use it: nvcc is asked.
FIRST_NVCC = {
    **dict.fromkeys((75, 80, 86, 87, 89, 90), (12, 0)),
    **dict.fromkeys((100, 101, 110, 120), (12, 8)),
    **dict.fromkeys((103, 121), (12, 9)),
    88: (13, 0),
    107: (13, 4),
}
# The names that TORCH_CUDA_ARCH_LIST allows.
_GENERATIONS = {
    "kepler": (35,),
    "maxwell": (50,),
    "pascal": (60,),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 120),
}
_ENTRY = re.compile(r"(?:sm_?|compute_)?([3-9]|1[0-9])[._]?([0-9])[af]?(?:-real|-virtual)?")


def parse_entry(word: str) -> tuple[int, ...]:
    """The capabilities that `9.0a`, `sm_86`, `12.0+PTX` or `Ampere` means; none if it is unknown.

    Suffixes change nothing: Hopper always gets sm_90a, and every build carries PTX.
    """
    word = word.lower().removesuffix("+ptx")
    if found := _ENTRY.fullmatch(word):
        return (int(found[1] + found[2]),)
    return _GENERATIONS.get(word, ())


def names(targets: tuple[int, ...]) -> str:
    return ", ".join(f"sm_{sm}" for sm in targets)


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
    exclusive_ptx: bool = False  # PTX of the code that no later GPU can run

    @property
    def _codes(self) -> list[Code]:
        return list(dict.fromkeys(unit.code for unit in units(set(), self.cubins)))

    def _served(self, code: Code) -> list[int]:
        return list(filter(code.serves, self.cubins))

    @property
    def cubin_names(self) -> tuple[str, ...]:
        suffixed = {f"{sm}{c.suffix}" for c in self._codes if c.suffix for sm in self._served(c)}
        return (*map(str, self.cubins), *sorted(suffixed))

    @property
    def ptx(self) -> int | None:
        """The oldest capability for which all code that later GPUs need has PTX."""
        oldest = (min(self._virtuals(code)) for code in self._codes if not code.exclusive)
        return max(oldest) if self.with_ptx and self._served(PORTABLE) else None

    def _virtuals(self, code: Code) -> list[int]:
        return sorted(set(map(code.virtual, self._served(code))))

    def _newest_ptx(self, code: Code) -> int:
        return max(code.virtuals) if code.exclusive or self.ptx is None else self.ptx

    def values(self, code: Code) -> list[str]:
        a = code.suffix
        targets = filter(code.has_cubin, self.cubins)
        cubins = [f"arch=compute_{code.virtual(sm)}{a},code=sm_{sm}{a}" for sm in targets]
        keeps_ptx = self.exclusive_ptx if code.exclusive else self.with_ptx
        # Later GPUs need only one PTX of each kernel, and PTX is twice as large as a cubin.
        virtuals = [sm for sm in self._virtuals(code) if keeps_ptx and sm <= self._newest_ptx(code)]
        return [*cubins, *(f"arch=compute_{sm}{a},code=compute_{sm}{a}" for sm in virtuals)]

    def all_values(self) -> list[str]:
        return list(dict.fromkeys(value for code in self._codes for value in self.values(code)))
