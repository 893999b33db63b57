"""What a library really holds, read from its bytes by tools that did not build it."""

from __future__ import annotations

import importlib.metadata
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pefile
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from flash_attn_dist.release.tools import module, run

_PROCESSORS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", 0x8664: "x86_64", 0xAA64: "aarch64"}


@dataclass(frozen=True)
class Linkage:
    platform: str  # as sys.platform
    arch: str
    exports: frozenset[str]
    needs: frozenset[str]
    search_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class Binary:
    linkage: Linkage
    cubins: Counter[str]  # how many compiled sources have code for each target, such as "90a"
    ptx: frozenset[int]
    policy: str | None  # the widest platform tag that auditwheel allows


def inspect(wheel: Path, library: Path) -> Binary:
    """`library` is the one in `wheel`, unpacked."""
    return Binary(
        linkage=read_linkage(library),
        cubins=Counter(_gpu_code(library, "--list-elf")),
        ptx=frozenset(int(target.rstrip("af")) for target in _gpu_code(library, "--list-ptx")),
        policy=_policy(wheel) if "manylinux" in wheel.name else None,
    )


def read_linkage(library: Path) -> Linkage:
    with library.open("rb") as file:
        is_elf = file.read(4) == b"\x7fELF"
    return _elf_linkage(library) if is_elf else _pe_linkage(library)


def _elf_linkage(library: Path) -> Linkage:
    with library.open("rb") as file:
        elf = ELFFile(file)
        dynamic, symbols = elf.get_section_by_name(".dynamic"), elf.get_section_by_name(".dynsym")
        assert isinstance(dynamic, DynamicSection) and isinstance(symbols, SymbolTableSection)
        tags = [vars(tag) for tag in dynamic.iter_tags()]
        defined = (symbol for symbol in symbols.iter_symbols() if symbol["st_shndx"] != "SHN_UNDEF")
        return Linkage(
            platform="linux",
            arch=_PROCESSORS.get(elf["e_machine"], elf["e_machine"]),
            exports=frozenset(s.name for s in defined if s["st_info"]["bind"] != "STB_LOCAL"),
            needs=frozenset(tag["needed"] for tag in tags if "needed" in tag),
            search_paths=tuple(
                tag[key] for tag in tags for key in ("rpath", "runpath") if key in tag
            ),
        )


def _pe_linkage(library: Path) -> Linkage:
    image = pefile.PE(data=library.read_bytes())
    exported = (
        image.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(image, "DIRECTORY_ENTRY_EXPORT") else []
    )
    # NVIDIA's static runtime exports this marker from every DLL that links it.
    names = {symbol.name.decode() for symbol in exported if symbol.name} - {
        "NvOptimusEnablementCuda"
    }
    return Linkage(
        platform="win32",
        arch=_PROCESSORS.get(image.FILE_HEADER.Machine, hex(image.FILE_HEADER.Machine)),
        exports=frozenset(names),
        needs=frozenset(
            entry.dll.decode() for entry in getattr(image, "DIRECTORY_ENTRY_IMPORT", [])
        ),
    )


def _gpu_code(library: Path, listing: str) -> list[str]:
    files = importlib.metadata.files("nvidia-cuda-cuobjdump") or []
    cuobjdump = next(Path(file.locate()) for file in files if file.stem == "cuobjdump")
    output = run(f"list the GPU code in {library.name}", [cuobjdump, listing, library])
    return re.findall(r"\.sm_([0-9]+[af]?)\.(?:cubin|ptx)$", output, re.MULTILINE)


def _policy(wheel: Path) -> str:
    report = run(f"run auditwheel on {wheel.name}", module("auditwheel", "show", "--json", wheel))
    return json.loads(report)["overall_tag"]
