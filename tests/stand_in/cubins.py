"""What a library's cubins hold, as NVIDIA's cuobjdump reads it."""

import re
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from flash_attn_dist.device_code import cubin_runs_on


@dataclass(frozen=True)
class Resources:
    registers: int  # of a thread
    static_shared_bytes: int


def cuobjdump(*arguments):
    files = metadata.files("nvidia-cuda-cuobjdump")
    program = next(file.locate() for file in files if file.name == "cuobjdump")
    return subprocess.check_output([program, *arguments], text=True)


@cache
def kernels_by_target(library):
    """Like {"90a": {symbol: Resources}}."""
    found = {}
    for cubin in cuobjdump("--dump-resource-usage", library).split("Fatbin elf code:")[1:]:
        kernels = found.setdefault(re.search(r"arch = sm_(\w+)", cubin)[1], {})
        for symbol, *numbers in re.findall(r"Function (\S+):\s+REG:(\d+) .*?SHARED:(\d+)", cubin):
            kernels[symbol] = Resources(*map(int, numbers))
    return found


def kernels_for(library, sm):
    """Those whose cubins run on this GPU."""
    fitting = (k for target, k in kernels_by_target(library).items() if cubin_runs_on(target, sm))
    return {symbol: resources for kernels in fitting for symbol, resources in kernels.items()}
