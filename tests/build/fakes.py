"""Stand-ins for NVIDIA's programs. The fake nvcc replays what real releases answer."""

import shlex
from pathlib import Path

from flash_attn_dist.build.toolkits import parse_toolkit
from flash_attn_dist.machine import Driver, Gpu, Machine

DATA = Path(__file__).parent / "data"
RELEASES = ("12.0", "12.4", "12.6", "12.8", "12.9", "13.0", "13.5")

A100 = Gpu("NVIDIA A100", 80)
H100 = Gpu("NVIDIA H100", 90)
RTX_5090 = Gpu("NVIDIA GeForce RTX 5090", 120)
T4 = Gpu("Tesla T4", 75)

# Its fatbins and its PTX are empty.
_NVCC = r"""
case $1 in --version|--list-gpu-code) exec cat {answers}.${{1#--}}.txt;; esac
home=$(dirname "$0")/..
while [ $# -gt 0 ]; do
  case $1 in -fatbin) source=$2;; --keep-dir) kept=$2;; -o) output=$2;; -ccbin) host=$2;; esac
  shift
done
echo "$output" >> "$home/calls"
{behaviour}
: > "$output"
: > "$kept/unit.ptx"
"""


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
    path.chmod(0o755)
    return path


def fake_nvcc(home, release, behaviour=""):
    """`behaviour` is shell code that runs before each compile, with $source, $host and $home."""
    answers = shlex.quote(str(DATA / f"nvcc-{release}"))
    return program(home / "bin/nvcc", _NVCC.format(answers=answers, behaviour=behaviour))


def compiled(home):
    """The toy's fatbins that the fake nvcc in `home` has been asked for since the last call."""
    calls = home / "calls"
    names = calls.read_text().split()
    calls.unlink()
    return sorted(name.removesuffix(".fatbin") for name in names if name != "probe.fatbin")


def fake_smi(folder, gpu, driver):
    row = f"{gpu.name}, {gpu.sm / 10:.1f}, {driver}"
    return program(folder / "nvidia-smi", f'[ -z "$1" ] || echo "{row}"')


def toolkit(release):
    answers = (DATA / f"nvcc-{release}.{kind}.txt" for kind in ("version", "list-gpu-code"))
    return parse_toolkit(Path(f"/cuda-{release}/bin/nvcc"), *(a.read_text() for a in answers))


def machine(*gpus, driver="580.65", **facts):
    return Machine(gpus=gpus, driver=Driver.from_release(driver) if gpus else None, **facts)


def write_library(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x7fELF\0" + record.to_json().encode() + b"\0")
