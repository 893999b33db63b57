"""Checks on a real GPU that the DLL, under Wine, computes the same bits as the Linux library.

`prepare` needs no GPU, but MinGW and Debian's wine64-tools. Its folder holds a copy of this file,
whose `compare` needs only Wine, the NVIDIA driver and Python.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

SMALL_CALLS, SMALL_BYTES, LARGE_BYTES = 300, 4 << 20, 400 << 20
# Of 32 bits, those that are random and those that are set: magnitudes near 1/4, and 1 for fp32.
NOISE = {
    "fp16": (0x87FF87FF, 0x30003000),
    "bf16": (0x80FF80FF, 0x3E003E00),
    "e4m3": (0x8F8F8F8F, 0x20202020),
    "fp32": (0x007FFFFF, 0x3F800000),
    "bool": (0x01010101, 0),
    "bits": (0xFFFFFFFF, 0),
}
# Every function of the driver takes at most twelve integers or pointers, so one thunk fits all.
FORWARDER = """#include <dlfcn.h>
#define P long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, \\
  long k, long l
#define FORWARD(name) __attribute__((ms_abi)) int forward_##name(P) { \\
  int (*real)(P) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name); \\
  return real(a, b, c, d, e, f, g, h, i, j, k, l); }
"""


def build_forwarder(folder, sources):
    """nvcuda.dll.so: a DLL for Wine that hands each call to the Linux driver."""
    names = sorted({n for file in sources for n in re.findall(r"\bcu[A-Z]\w+", file.read_text())})
    (folder / "nvcuda.c").write_text(FORWARDER + "".join(f"FORWARD({n})\n" for n in names))
    (folder / "nvcuda.spec").write_text("".join(f"@ stdcall {n}() forward_{n}\n" for n in names))
    command = ["winegcc", "-shared", "-s", "nvcuda.spec", "nvcuda.c", "-o", "nvcuda.dll"]
    subprocess.run(command, cwd=folder, check=True)


def choose(outcomes):
    """Small calls, and the smallest larger one for each kernel that those do not launch."""
    served = [outcome for outcome in outcomes if outcome.launches]
    chosen = [outcome for outcome in served if outcome.call.end < SMALL_BYTES][:SMALL_CALLS]
    seen = {launch.kernel for outcome in chosen for launch in outcome.launches}
    for outcome in sorted(served, key=lambda outcome: outcome.call.end):
        kernels = {launch.kernel for launch in outcome.launches}
        if outcome.call.end + outcome.workspace_bytes < LARGE_BYTES and kernels - seen:
            chosen.append(outcome)
            seen |= kernels
    return chosen, seen


def repeatable(outcome):
    """The outputs, but for gradients that atomics sum in an order that varies from run to run."""
    fields = [(k, v) for launch in outcome.launches for k, v in launch.pointers.items()]
    summed = {name.split(".")[1] for name, at in fields if at and name.startswith("scratch.d")}
    if outcome.call["k_rows"] <= 16:  # one tile of keys
        summed.discard("dq")
    return [b for b in outcome.call.buffers if b.written and b.name not in summed]


def lines(outcome, call_line):
    for buffer in outcome.call.buffers:
        if buffer.element == "int32":
            yield " ".join(map(str, ("write", buffer.offset, *buffer.values)))
        else:
            random, fixed = NOISE[buffer.element]
            yield f"noise {buffer.offset} {-(-buffer.bytes // 4)} {random} {fixed}"
    digests = [f"digest {b.offset} {-(-b.bytes // 4)}" for b in repeatable(outcome)]
    yield from (*digests, call_line, *digests)


def prepare(folder, library, dll, mingw):
    from tests.stand_in.calls import STREAM, TURING, make_call
    from tests.stand_in.gpus import GPUS
    from tests.stand_in.harness import CSRC, HERE, Harness, Programs
    from tests.stand_in.script import call_line

    folder.mkdir(parents=True)
    native, windows = Programs.build(folder), Programs.build(folder, mingw, windows=True)
    harness, calls = Harness(library, native), [make_call(seed) for seed in range(12000)]
    for call in calls[::5]:  # an H100 runs these kernels only when asked to
        call.fields["attention.family"] = TURING
    chosen, kernels = choose(harness.run(GPUS["H100"], calls))
    script = [f"allocate {2 * max(o.call.end + o.workspace_bytes for o in chosen)}"]
    for outcome in chosen:
        assert outcome.call.fields.pop("attention.stream") == STREAM
        script += lines(outcome, call_line(outcome.call, harness.layouts))
    (folder / "calls.txt").write_text("\n".join(script))
    native.driver.unlink()
    windows.driver.unlink()
    build_forwarder(folder, [CSRC / "host/driver.h", HERE / "replay.cpp"])
    for file in (library, dll, __file__):
        shutil.copy(file, folder)
    print(f"{len(chosen)} calls, which launch {len(kernels)} of {len(harness.names)} kernels")


def compare(folder, wine):
    commands = (
        ["./replay", "libcuda.so.1", "./libflash_attn.so", "calls.txt"],
        [wine, "replay.exe", "./nvcuda.dll.so", "./flash_attn.dll", "calls.txt"],
    )
    linux, windows = (
        subprocess.check_output(command, cwd=folder, input="", text=True) for command in commands
    )
    calls = re.findall(r"^status (\d+)", linux, re.MULTILINE)
    digests = re.findall(r"digest (\d+)", linux)
    failed = [status for status in calls if status != "0"]
    differing = sum(a != b for a, b in zip(linux.splitlines(), windows.splitlines(), strict=True))
    written = len(set(digests)) - len(digests) // 2
    print(
        f"{len(calls)} calls, {len(failed)} failed; {len(digests) // 2} outputs, {written} changed"
    )
    print(f"{differing} lines differ between Linux and Wine")
    sys.exit(1 if failed or differing or not written else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("prepare", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--library", type=Path, help="libflash_attn.so, of this checkout")
    parser.add_argument("--dll", type=Path, help="flash_attn.dll, with the same GPU code")
    parser.add_argument("--mingw", default="x86_64-w64-mingw32-g++")
    parser.add_argument("--wine", default="wine")
    given = parser.parse_args()
    if given.command == "prepare":
        prepare(given.folder, given.library, given.dll, given.mingw)
    else:
        compare(given.folder, given.wine)
