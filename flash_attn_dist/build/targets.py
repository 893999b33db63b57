"""GPU targets as people write them, and the facts about them that no installed nvcc can tell."""

from __future__ import annotations

import re

HOPPER = 90

# The first nvcc for each capability. Only advice and the spelling check use it: nvcc is asked.
FIRST_NVCC = {
    **dict.fromkeys((80, 86, 87, 89, 90), (12, 0)),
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


def release_targets(arch: str) -> tuple[int, ...]:
    """The fewest cubins that cover every GPU from Ampere on. Tegra boards need their own."""
    return (80, 87, 90, 100, 110, 120) if arch == "aarch64" else (80, 90, 100, 120)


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
