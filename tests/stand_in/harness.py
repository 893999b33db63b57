"""Builds the stand-in and the replay program for a system, and runs a library on them."""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests.stand_in.calls import Call
from tests.stand_in.layouts import read_layouts
from tests.stand_in.script import STRUCTS, call_line

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
OK, NEEDS_WORKSPACE, INVALID, NOT_BUILT, NO_CODE, CUDA_ERROR, UNSUPPORTED = range(7)


@dataclass(frozen=True)
class Programs:
    driver: Path
    replay: Path
    emulator: tuple = ()
    environ: Mapping[str, str] | None = None

    @classmethod
    def build(cls, folder, cxx="g++", windows=False, **options):
        """Keeps what the folder already holds."""
        names = ("nvcuda.dll", "replay.exe") if windows else ("libcuda.so.1", "replay")
        driver, replay = (folder / name for name in names)
        common = [cxx, "-std=c++20", "-O1", "-s", f"-I{CSRC}", f"-I{CSRC}/include"]
        static = ["-static"] if windows else ["-static-libstdc++", "-static-libgcc", "-ldl"]
        shared = ["-shared", *([] if windows else ["-fPIC", f"-Wl,-soname,{driver.name}"])]
        for source, kind, made in (("driver.cpp", shared, driver), ("replay.cpp", [], replay)):
            if not made.exists():
                subprocess.run([*common, HERE / source, *kind, *static, "-o", made], check=True)
        return cls(driver, replay, **options)

    def run(self, library, lines):
        with tempfile.NamedTemporaryFile("w") as script:
            script.write("\n".join(lines))
            script.flush()
            command = [*self.emulator, self.replay, self.driver, library.absolute(), script.name]
            done = subprocess.run(
                command, env=self.environ, input="", capture_output=True, text=True
            )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


@dataclass(frozen=True)
class Launch:
    kernel: str  # as fa_kernel_names has it
    symbol: str = field(compare=False)
    context: str
    stream: int
    blocks: int
    threads: int
    shared_bytes: int
    pdl: int = field(compare=False)  # the stand-in tells it from PTX, which builds may leave out
    cluster: int
    parameters: tuple[dict, ...]  # each one's fields
    pointers: dict = field(compare=False)  # those of the fields that are addresses


@dataclass(frozen=True)
class Memset:
    address: int
    bytes: int
    value: int
    stream: int


@dataclass
class Outcome:
    call: Call = field(compare=False, repr=False)
    plan_status: int
    workspace_bytes: int
    family: str
    kernel: str
    status: int = OK
    message: str = ""
    events: list[Launch | Memset] = field(default_factory=list)

    @property
    def launches(self):
        return [event for event in self.events if isinstance(event, Launch)]


def _parameter_types(demangled):
    return re.fullmatch(r".*\((.*)\)", demangled)[1].split(", ")


class Harness:
    """Knows the kernels of a library that runs on this machine, and their parameters' layouts."""

    def __init__(self, library, programs, csrc=CSRC):
        self.library, self.programs = library, programs
        self.names = dict(zip(_kernel_symbols(library), kernel_names(library), strict=True))
        demangled = subprocess.check_output(["c++filt", *self.names], text=True).splitlines()
        types = dict(zip(self.names, map(_parameter_types, demangled), strict=True))
        self.layouts = read_layouts(csrc, sorted({*STRUCTS}.union(*types.values())))
        self._parameters = {symbol: [self.layouts[t] for t in types[symbol]] for symbol in types}

    def lines(self, gpu, calls, any_cubin=False):
        """A script. A string among the calls is a command for the stand-in."""
        yield gpu.command(any_cubin)
        for symbol, layouts in self._parameters.items():
            yield from (f"parameter {symbol} {layout.size}" for layout in layouts)
        for call in calls:
            yield call if isinstance(call, str) else call_line(call, self.layouts)

    def run(self, gpu, calls, any_cubin=False):
        return self.parse(calls, self.programs.run(self.library, self.lines(gpu, calls, any_cubin)))

    def parse(self, calls, output):
        pending, outcomes = (call for call in calls if isinstance(call, Call)), []
        for line in output:
            kind, *words = line.split()
            if kind == "plan":
                outcomes.append(Outcome(next(pending), int(words[0]), int(words[1]), *words[2:]))
            elif kind == "launch":
                outcomes[-1].events.append(self._launch(*words))
            elif kind == "memset":
                outcomes[-1].events.append(Memset(*map(int, words)))
            elif kind == "status":
                outcomes[-1].status, outcomes[-1].message = int(words[0]), " ".join(words[1:])
        assert next(pending, None) is None
        return outcomes

    def _launch(self, symbol, context, *words):
        parameters, pointers = [], {}
        for layout, text in zip(self._parameters[symbol], words[6:], strict=True):
            parameters.append(layout.unpack(bytes.fromhex(text)))
            pointers |= {name: parameters[-1][name] for name in layout.addresses}
        numbers = map(int, words[:6])
        return Launch(self.names[symbol], symbol, context, *numbers, tuple(parameters), pointers)


def kernel_names(library):
    loaded = ctypes.CDLL(str(library.absolute()))
    loaded.fa_kernel_names.restype = ctypes.c_char_p
    return loaded.fa_kernel_names().decode().split()


def _kernel_symbols(library):
    """In the same order: the table's pointers to them, which the loader relocates."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        constants = elf.get_section_by_name(".rodata")
        text, start = constants.data(), constants["sh_addr"]
        pointers = elf.get_section_by_name(".rela.dyn").iter_relocations()
        targets = [p["r_addend"] - start for p in sorted(pointers, key=lambda p: p["r_offset"])]
    found = (re.compile(rb"_Z\w+").match(text, target) for target in targets if target >= 0)
    return [symbol[0].decode() for symbol in found if symbol]
