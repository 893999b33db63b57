"""Finds a C++ compiler that a toolkit accepts, by compiling and linking a few lines with each."""

from __future__ import annotations

import itertools
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flash_attn_dist.build.compiler_output import first_error
from flash_attn_dist.build.toolchain import (
    OBJECTS_FILE,
    HostCompiler,
    Toolchain,
    environment,
    workspace,
    write_files,
)
from flash_attn_dist.errors import Problem
from flash_attn_dist.process import attempt, output_of
from flash_attn_dist.settings import Settings

_OLDEST_GCC = 10  # for C++20
_FALLBACKS = ("g++", *(f"g++-{major}" for major in range(20, _OLDEST_GCC - 1, -1)), "clang++")
# Touches each part of a toolkit that can be missing: the runtime, CCCL and the driver's header.
_PROBE = b"""
#include <cuda.h>
#include <concepts>
#include <cuda/std/version>
template <std::integral T> __global__ void probe(T* value) { *value = 1; }
void launch() { probe<int><<<1, 1>>>(nullptr); }
"""


class UnfitCompiler(Problem):
    """The fault is the host compiler's, so an older toolkit would refuse it too."""


def split_cxx(words: Sequence[str]) -> tuple[tuple[str, ...], str, tuple[str, ...]]:
    """CXX="ccache g++ -m64" as launcher, compiler and arguments."""
    programs = [words[0], *itertools.takewhile(lambda word: not word.startswith("-"), words[1:])]
    return tuple(programs[:-1]), programs[-1], tuple(words[len(programs) :])


def host_compilers(settings: Settings, windows: bool) -> list[HostCompiler]:
    """CXX alone if it is set, else every compiler on PATH, best first."""
    names: Sequence[str] = ("cl",) if windows else _FALLBACKS
    arguments: tuple[str, ...] = ()
    if settings.cxx:
        _, name, arguments = split_cxx(settings.cxx)
        names = (name,)
    found = list(_on_path(names, settings.environ))
    if found:
        return [_describe(path, arguments) for path in found]
    if settings.cxx:
        raise Problem(f"CXX names {names[0]}, which was not found", fix="correct or unset CXX")
    raise Problem(
        "compiling needs a C++ compiler, and there is none on PATH",
        fix="install Visual Studio's C++ tools and build from its x64 Native Tools prompt"
        if windows
        else "install g++ (`apt install g++`, `dnf install gcc-c++`), or set CXX",
    )


def _describe(path: Path, arguments: tuple[str, ...]) -> HostCompiler:
    identity = attempt(path, "--version")[1]  # cl prints its version, then fails
    specs = output_of(path, "-dumpspecs") if "conda" in identity else ""
    return HostCompiler(path, arguments, identity, specs)


def _on_path(names: Sequence[str], environ: Mapping[str, str]) -> Iterator[Path]:
    found = (shutil.which(name, path=environ.get("PATH")) for name in names)
    return (Path(path).absolute() for path in found if path)


def try_compile(toolchain: Toolchain, sm: int, environ: Mapping[str, str]) -> str | None:
    """The output of the probe, if it fails."""
    output = f"probe{toolchain.object_suffix}"
    commands = (
        toolchain.compile("probe.cu", output, [f"arch=compute_{sm},code=sm_{sm}"]),
        toolchain.link("probe.dll" if toolchain.windows else "probe.so"),
    )
    with workspace(toolchain) as folder:
        write_files(folder, {"probe.cu": _PROBE, OBJECTS_FILE: output.encode()})
        for command in commands:
            succeeded, text = attempt(*command, timeout=600, cwd=folder, env=environment(environ))
            if not succeeded:
                return text
    return None


def explain_probe(toolchain: Toolchain, output: str, cxx_is_set: bool) -> Problem:
    nvcc = f"{toolchain.nvcc} (release {toolchain.version})"
    evidence = first_error(output, lines=1)
    host = toolchain.host.path
    if newest := re.search(r"gcc versions later than (\d+)", output):
        fitting = f"g++-{newest[1]}"
        present = f"CXX names {host}." if cxx_is_set else f"{fitting} is missing from PATH."
        return UnfitCompiler(
            f"{host} is too new for {nvcc}",
            f"That nvcc takes gcc {_OLDEST_GCC} to {newest[1]}. {present}",
            fix=f"install {fitting}" + (f" and set CXX={fitting}" if cxx_is_set else ""),
        )
    if re.search(r"c\+\+20|concepts: No such file|cc1plus", output, re.IGNORECASE):
        fix = f"install g++ {_OLDEST_GCC} or later, and set CXX to it"
        return UnfitCompiler(f"{host} cannot compile C++20 for {nvcc}", *evidence, fix=fix)
    if re.search(r"No such file|not found|cannot (find|open)", output):
        return Problem(
            f"the toolkit of {nvcc} is incomplete",
            *evidence,
            fix="install the whole CUDA Toolkit (nvcc, nvvm, cudart-dev and cccl), "
            "or set CUDA_HOME to another",
        )
    fix = "set CUDA_HOME to another toolkit, or CXX to a compiler that this one supports"
    return Problem(f"{nvcc} cannot compile a test file with {host}", *evidence, fix=fix)
