"""The build record: JSON inside the library, which can be read without loading it."""

from __future__ import annotations

import json
import mmap
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flash_attn_dist.device_code import DeviceCode
from flash_attn_dist.errors import Problem

FORMAT = 1
_MARKER = "flash_attn_build_record"  # the first key, whose value is the format
_IN_BINARY = re.compile(rb'\{"%b": [^\0]*' % _MARKER.encode())


@dataclass(frozen=True)
class BuildRecord:
    version: str  # of the package
    fingerprint: str  # of the sources
    nvcc: str  # like "12.9.86"
    cubins: tuple[str, ...]  # like "80" and "90a"
    ptx: int | None
    disabled: tuple[str, ...] = ()  # suffixes of the flags that left something out

    @property
    def code(self) -> DeviceCode:
        major, minor = self.nvcc.split(".")[:2]
        return DeviceCode((int(major), int(minor)), self.cubins, self.ptx)

    def to_dict(self) -> dict[str, Any]:
        return {_MARKER: FORMAT, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> BuildRecord:
        """Keys that a later release adds are ignored."""
        return cls(
            version=data["version"],
            fingerprint=data["fingerprint"],
            nvcc=data["nvcc"],
            cubins=tuple(data["cubins"]),
            ptx=data["ptx"],
            disabled=tuple(data["disabled"]),
        )

    @classmethod
    def from_binary(cls, library: bytes | mmap.mmap) -> BuildRecord:
        """Raises ValueError if these bytes hold no record."""
        found = _IN_BINARY.search(library)
        try:
            return cls.from_dict(json.loads(found[0] if found else b"{}"))
        except KeyError:
            raise ValueError("it holds no build record") from None

    @classmethod
    def from_file(cls, library: Path) -> BuildRecord:
        try:
            with (
                library.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                return cls.from_binary(content)
        except (OSError, ValueError) as error:
            raise Problem(f"{library} is not a flash-attn library: {error}") from None
