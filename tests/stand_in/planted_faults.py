"""Plants faults in a copy of csrc, one at a time, and shows that test_arithmetic.py finds each.

pytest runs this file only when it is named, since each fault compiles a unit to PTX. The other
kernels are the library's.
"""

import re
import subprocess
from dataclasses import dataclass

import pytest

from flash_attn_dist import kernels
from flash_attn_dist.build.ninja_wrapper import KEPT
from flash_attn_dist.build.sources import Snapshot, unit_source
from flash_attn_dist.build.survey import ROOT, current_plan
from flash_attn_dist.build.toolchain import workspace
from tests.stand_in.cases import check_all
from tests.stand_in.emulation import extract_ptx, private_emulator

ONLY_PLAIN_BF16 = {"FP16", "FP8", "SOFTCAP", "ALIBI", "DROPOUT"}


@dataclass(frozen=True)
class Fault:
    name: str
    family: str
    direction: str
    right: str  # a text in the unit's sources
    wrong: str
    symptom: str  # a pattern

    def __str__(self):
        return f"{self.name}, {self.family}"


_SIGN = "fast_exp2(fmaf(x, scale, -max[r]))", "fast_exp2(fmaf(x, scale, max[r]))"
_KEY = "clamp(keys.end, 0, keys_)", "clamp(keys.end, 0, keys_ - 1)"
_SCALE = "kDk ? p.scale :", "kDk ? 1.02f * p.scale :"
_BARRIER = {
    "hopper": ("NewJob || !kSequential ? k_.wait() : k_.stage()", "k_.stage()"),
    "portable": ("(tile);\n    }\n    __syncthreads();", "(tile);\n    }"),
}
# The row that these read is masked, so the results stay right.
_OVERRUN = {
    "hopper": ("start = kMapExtent - span.length", "start = kMapExtent - span.length - 1"),
    "portable": ("further < span.length - first - own", "further <= span.length - first - own"),
}
FAULTS = [
    fault
    for family in ("hopper", "portable")
    for fault in (
        Fault("a wrong sign in the softmax", family, "forward", *_SIGN, "is off by"),
        Fault("a dropped key", family, "forward", *_KEY, "is off by"),
        Fault("a wrong scale on dK", family, "backward", *_SCALE, "dk .*is off by"),
        Fault("a missing barrier", family, "forward", *_BARRIER[family], "a race"),
        Fault("a read past a tensor", family, "forward", *_OVERRUN[family], "out of bounds"),
    )
]


def unit_of(fault):
    units = {unit.name: unit for unit in kernels.units(ONLY_PLAIN_BF16, [90])}
    return units[f"{fault.family}_{fault.direction}_d64"]


def planted(files, fault):
    """The files, with the fault in them."""
    right, wrong = fault.right.encode(), fault.wrong.encode()
    assert any(right in text for text in files.values()), f"update {fault} in planted_faults.py"
    return {name: text.replace(right, wrong) for name, text in files.items()}


@pytest.fixture
def tools(monkeypatch, provided):
    monkeypatch.setenv("CUDA_HOME", str(provided("TEST_PYPI_NVCC") / "nvidia/cu13"))
    monkeypatch.setenv("FLASH_ATTN_CUDA_ARCHS", "90")
    return current_plan().tools


def compile_with(fault, tools, folder):
    """Writes the PTX of the fault's unit to the folder."""
    unit, snapshot = unit_of(fault), Snapshot(ROOT, tools.cutlass)
    source, text = unit_source(unit)
    target = f"compute_{unit.code.virtual(90)}{unit.code.suffix}"
    with workspace(planted(snapshot.add(source, text), fault), tools.nvcc) as room:
        (room / f"unit.fatbin{KEPT}").mkdir()
        command = tools.nvcc.compile(source, "unit.fatbin", [f"arch={target},code={target}"])
        subprocess.run(command, cwd=room, check=True)
        extract_ptx(room / "unit.fatbin", folder)


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_the_cases_find_a_fault(
    fault, tools, cases, emulated_library, kernel_ptx, emulator_of, tmp_path
):
    compile_with(fault, tools, ptx := tmp_path / "ptx")
    (ptx / "sound").symlink_to(kernel_ptx.absolute())
    # The driver takes a symbol's first line in the index.
    index, others = ((folder / "index.txt").read_text() for folder in (ptx, kernel_ptx))
    (ptx / "index.txt").write_text(index + re.sub(r"(\S+)\n", r"sound/\1\n", others))
    touched = [
        case
        for case, symbols in cases.items()
        if case.family == fault.family and not symbols.isdisjoint(index.split())
    ]
    check_all(touched, emulator_of)

    faulty = private_emulator(emulated_library, ptx, emulator_of(fault.family).gpu, tmp_path)
    with pytest.raises(AssertionError, match=fault.symptom) as failure:
        check_all(touched, lambda family: faulty)
    print(failure.value)
