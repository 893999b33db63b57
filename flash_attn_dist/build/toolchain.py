"""The compilers' command lines, and the temporary workspace in which they run.

nvcc hands its arguments to a shell, so a `$` in any path would break it, and paths end up in
the binary. The workspace therefore links to the tools, and holds a copy of the sources.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from flash_attn_dist.build.ninja_wrapper import KEPT

INCLUDE_FOLDERS = ("csrc", "csrc/include", "cutlass")

_INCLUDES = tuple(f"-I{folder}" for folder in INCLUDE_FOLDERS)
_OBJECTS_FILE = "objects.rsp"
_EXPORTS_FILE = "exports.map"
_SPECS_FILE = "builtin.specs"
# The user's flags come after the defaults, and so override them, but before what is required.
_GNU_DEFAULTS = ("-O3", "-DNDEBUG")
_ELF_DEFAULTS = ("-fstack-protector-strong", "-fstack-clash-protection")
_FORTIFY = ("-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2")
_ELF_LINK_DEFAULTS = ("-Wl,-z,relro,-z,now,-z,noexecstack,--build-id=sha1",)
_MINGW_LINK_DEFAULTS = ("-Wl,--dynamicbase,--high-entropy-va,--nxcompat,--build-id",)
# With exact arithmetic and no fused multiply-adds, every processor makes the same plans.
_GNU = ("-std=c++20", "-fno-fast-math", "-ffp-contract=off")
_ELF = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_ELF_LINK = (f"-Wl,--version-script={_EXPORTS_FILE},--no-undefined,--gc-sections", "-ldl")
_STATIC_CXX = ("-static-libstdc++", "-static-libgcc")
_MINGW_LINK = ("-static", "-Wl,--no-insert-timestamp,--gc-sections")
_CONFORMING_MSVC = ("/Zc:__cplusplus", "/Zc:preprocessor", "/utf-8")
_MSVC = ("/nologo", "/std:c++20", "/O2", "/DNDEBUG", "/EHsc", "/MT", "/Brepro", *_CONFORMING_MSVC)
# From 2.41 on, glibc declares math functions of C23 (cospi, rsqrt) in conflict with CUDA before
# 13.2. This wraps its header and hides them. So would -U_GNU_SOURCE, but that breaks <mutex>.
_GLIBC_WRAPPER = {
    "glibc/bits/mathcalls.h": b"""
#pragma push_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#include_next <bits/mathcalls.h>
#pragma pop_macro("__GLIBC_USE_IEC_60559_FUNCS_EXT_C23")
"""
}


def survives_nvcc(path: str) -> bool:
    """Whether a path can go into a POSIX shell command, or a search path, without quoting."""
    return re.fullmatch(r"[\w/.+@=-]+", path, re.ASCII) is not None


@dataclass(frozen=True)
class HostCompiler:
    """Compiles and links the library's own code, which needs nothing of CUDA."""

    path: PurePath
    arguments: tuple[str, ...] = ()
    identity: str = ""  # its answer to --version
    specs: str = ""  # gcc's built-in specs, where the installed ones would add an RPATH
    system: str = "linux"  # that it builds for, as in sys.platform
    static_cxx: bool = True  # so that the libstdc++ that Python has loaded does not matter
    flags: tuple[str, ...] = ()  # the user's, for compiling
    link_flags: tuple[str, ...] = ()  # and for linking

    @property
    def msvc(self) -> bool:
        return self.path.stem.lower() in ("cl", "clang-cl")

    @property
    def object_suffix(self) -> str:
        return ".obj" if self.msvc else ".o"

    @property
    def description(self) -> str:
        """Like "g++ (Debian 12.2.0-14) 12.2.0"."""
        return self.identity.strip().partition("\n")[0]

    def compile(self, source: str, output: str, has_assembly: bool = False) -> list[str]:
        start = [str(self.path), *self.arguments, *_INCLUDES]
        if self.msvc:
            return [*start, *_MSVC, *self.flags, "/c", source, f"/Fo{output}"]
        defaults, required = [*_GNU_DEFAULTS], [*_GNU]
        if self.system == "linux":
            users_choice = any(re.search("_FORTIFY_SOURCE|^-O0", flag) for flag in self.flags)
            defaults += [*_ELF_DEFAULTS, *(() if users_choice else _FORTIFY)]
            required += _ELF
        if has_assembly:  # link-time optimisation would part it from the code that names it
            required.append("-fno-lto")
        return [*start, *defaults, *self.flags, *required, "-c", source, "-o", output]

    def link_files(self, objects: Sequence[str]) -> dict[str, bytes]:
        """What the link command reads from the workspace, besides the objects."""
        return {
            _OBJECTS_FILE: "\n".join(objects).encode(),
            _EXPORTS_FILE: b"{ global: fa_*; local: *; };\n",
            _SPECS_FILE: self.specs.encode(),
        }

    def link(self, output: str) -> list[str]:
        start = [str(self.path), *self.arguments, f"@{_OBJECTS_FILE}"]
        if self.msvc:
            return [*start, "/nologo", "/LD", f"/Fe{output}", "/link", "/Brepro", *self.link_flags]
        debug = any(re.match(r"-g(?!0|no-)", flag) for flag in (*self.flags, *self.link_flags))
        command = [*start, "-shared", *(() if debug else ("-s",)), "-o", output]
        if self.system == "win32":
            return [*command, *_MINGW_LINK_DEFAULTS, *self.link_flags, *_MINGW_LINK]
        command += [*_ELF_LINK_DEFAULTS, *self.link_flags, "-fno-fast-math", *_ELF_LINK]
        specs = [f"-specs={_SPECS_FILE}"] if self.specs else []
        return [*command, *(_STATIC_CXX if self.static_cxx else ()), *specs]


@dataclass(frozen=True)
class Nvcc:
    """Makes fatbins. Its host compiler only preprocesses."""

    path: PurePath
    version: str
    host: HostCompiler

    @property
    def links(self) -> dict[str, PurePath]:
        """The workspace's symbolic links. Windows reserves them for administrators."""
        links = {"cuda": self.path.parent.parent, "host": self.host.path.parent}
        return {} if self.host.msvc else links

    def _reach(self, program: PurePath, link: str) -> str:
        """By its link only if need be, so that the log shows which program ran."""
        if self.host.msvc or survives_nvcc(str(program)):
            return str(program)
        return str(link / program.relative_to(self.links[link]))

    def compile(self, source: str, output: str, gencode: Sequence[str]) -> list[str]:
        """The folder OUTPUT + KEPT must exist. It receives the PTX, which describes the kernels."""
        for_host = (*self.host.arguments, *(_CONFORMING_MSVC if self.host.msvc else ()))
        return [
            *(self._reach(self.path, "cuda"), "-ccbin", self._reach(self.host.path, "host")),
            *(f"-Xcompiler={argument}" for argument in for_host),
            *("-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr"),
            *(*_INCLUDES, "-Iglibc"),
            *(f"-gencode={value}" for value in gencode),
            # Unlike --compress-mode, this compression is understood by every CUDA 12 driver.
            *("-Xptxas=-v", "-Xfatbin=-compress-all"),
            # The same format, a sixth smaller. CUDA 13 has a better one.
            *(["-Xfatbin=-compress-level=12"] if self.version.startswith("12.9.") else []),
            # nvcc would hash the source's absolute path into symbol names.
            f"-Xcicc=--orig_src_path_name={source}",
            *("--keep", "--keep-dir", output + KEPT, "-fatbin", source, "-o", output),
        ]


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For compilers: temporary files stay in the workspace, and messages are ones we can read."""
    # Debug information names the current folder as PWD does. This name is the same in every build.
    folder = {"PWD": "/proc/self/cwd"} if sys.platform == "linux" else {}
    return {**environ, **folder, "TMPDIR": ".", "LC_ALL": "C"}


@contextmanager
def workspace(files: Mapping[str, bytes], nvcc: Nvcc | None = None) -> Iterator[Path]:
    usable = os.name == "nt" or survives_nvcc(os.path.realpath(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(prefix="flash-attn-", dir=None if usable else "/tmp") as name:
        folder = Path(name)
        for link, target in (nvcc.links if nvcc else {}).items():
            (folder / link).symlink_to(target)
        for file, content in {**files, **(_GLIBC_WRAPPER if nvcc else {})}.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        yield folder
