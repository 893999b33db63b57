"""What the kernels' configurations depend on."""

from functools import cache
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver


class Gpu(NamedTuple):
    target: GPUTarget | None  # None is Triton's interpreter
    shared_memory: int  # bytes that one program may use
    wave_size: int
    processors: int


INTERPRETER = Gpu(target=None, shared_memory=64 * 1024, wave_size=32, processors=4)


@cache
def gpu_of(device: torch.device) -> Gpu:
    with torch.cuda.device(device):
        target = driver.active.get_current_target()
    facts = driver.active.utils.get_device_properties(device.index)
    return Gpu(target, facts["max_shared_mem"], target.warp_size, facts["multiprocessor_count"])
