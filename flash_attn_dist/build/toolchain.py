"""The compiler's command lines, and the temporary workspace in which they run.

nvcc hands its arguments to a shell, so a `$` in any path would break it, and paths end up in
the binary. The workspace therefore links to the tools, and holds a copy of the sources.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

INCLUDE_FOLDERS = ("csrc", "csrc/include", "cutlass")
OBJECTS_FILE = "objects.rsp"

_EXPORTS_FILE = "exports.map"
_SPECS_FILE = "builtin.specs"
_LANGUAGE = ("-std=c++20", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr")
_GCC = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_STATIC_CXX = ("-static-libstdc++", "-static-libgcc")
_LD = (f"--version-script={_EXPORTS_FILE}", "--no-undefined", "--gc-sections", "--strip-all")
_TARGET_FOLDERS = {"x86_64": "x86_64-linux", "aarch64": "sbsa-linux"}
_MSVC = ("/Zc:__cplusplus", "/Zc:preprocessor", "/EHsc", "/MT", "/bigobj", "/utf-8", "/Brepro")


def survives_nvcc(path: str) -> bool:
    """Whether a path can go into a POSIX shell command, or a search path, without quoting."""
    return re.fullmatch(r"[\w/.+@=-]+", path, re.ASCII) is not None


@dataclass(frozen=True)
class HostCompiler:
    path: PurePath
    arguments: tuple[str, ...] = ()
    identity: str = ""  # its answer to --version
    specs: str = ""  # gcc's built-in specs, where the installed ones would add an RPATH


@dataclass(frozen=True)
class Toolchain:
    nvcc: PurePath
    version: str
    host: HostCompiler
    windows: bool = False
    cross_from: str | None = None  # this machine's architecture, if the library is for another
    cudart_dir: Path | None = None
    static_cxx: bool = True  # so that the libstdc++ that Python has loaded does not matter

    @property
    def links(self) -> dict[str, PurePath]:
        """The workspace's symbolic links. Windows reserves them for administrators."""
        links = {"cuda": self.nvcc.parent.parent, "host": self.host.path.parent}
        return {} if self.windows else links | {"cudart": self._cudart}

    @property
    def files(self) -> dict[str, bytes]:
        """What the link command reads from the workspace, besides the objects."""
        exports = b"{ global: fa_*; local: *; };\n"
        return {_EXPORTS_FILE: exports, _SPECS_FILE: self.host.specs.encode()}

    @property
    def object_suffix(self) -> str:
        return ".obj" if self.windows else ".o"

    @property
    def _cudart(self) -> PurePath:
        # PyPI's nvcc looks in lib64, which its packages do not have.
        return self.cudart_dir or self.nvcc.parent.parent / ("lib/x64" if self.windows else "lib")

    def _reach(self, program: PurePath, link: str) -> str:
        """By its link only if need be: sccache runs compilers from other folders too."""
        if self.windows or survives_nvcc(str(program)):
            return str(program)
        return str(link / program.relative_to(self.links[link]))

    def _driver(self) -> list[str]:
        start = [self._reach(self.nvcc, "cuda"), "-ccbin", self._reach(self.host.path, "host")]
        if self.cross_from:  # the headers are the same for every architecture
            start.append(f"--target-directory={_TARGET_FOLDERS[self.cross_from]}")
        return start + _passed(
            "-Xcompiler", *self.host.arguments, *(_MSVC if self.windows else _GCC)
        )

    def compile(self, source: str, output: str, gencode: Sequence[str]) -> list[str]:
        command = [*self._driver(), *_LANGUAGE, *(f"-I{folder}" for folder in INCLUDE_FOLDERS)]
        if gencode:
            command += [f"-gencode={value}" for value in gencode]
            # Unlike --compress-mode, this compression is understood by every CUDA 12 driver.
            command += ["-Xptxas=-v", "-Xfatbin=-compress-all"]
            # nvcc would hash the source's absolute path into symbol names.
            command += [f"{tool}=--orig_src_path_name={source}" for tool in ("-Xcudafe", "-Xcicc")]
        return [*command, "-c", source, "-o", output]

    def link(self, output: str) -> list[str]:
        """Links the objects that OBJECTS_FILE lists."""
        command = [*self._driver(), "-shared", "--cudart=static", "--no-device-link"]
        if self.windows:
            command += [f"-L{self._cudart}", "-Xlinker=/Brepro"]
        else:
            command += ["-Lcudart", *_passed("-Xlinker", *_LD)]
            command += _passed("-Xcompiler", *_STATIC_CXX) if self.static_cxx else []
            command += _passed("-Xcompiler", f"-specs={_SPECS_FILE}") if self.host.specs else []
        return [*command, "--options-file", OBJECTS_FILE, "-o", output]


def _passed(option: str, *arguments: str) -> list[str]:
    return [f"{option}={argument}" for argument in arguments]


def environment(environ: Mapping[str, str]) -> dict[str, str]:
    """For compilers: temporary files stay in the workspace, and messages are ones we can read."""
    return {**environ, "TMPDIR": ".", "LC_ALL": "C"}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def workspace(toolchain: Toolchain) -> Iterator[Path]:
    usable = toolchain.windows or survives_nvcc(os.path.realpath(tempfile.gettempdir()))
    with tempfile.TemporaryDirectory(prefix="flash-attn-", dir=None if usable else "/tmp") as name:
        folder = Path(name)
        for link, target in toolchain.links.items():
            (folder / link).symlink_to(target)
        write_files(folder, toolchain.files)
        yield folder
