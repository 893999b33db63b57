"""What the kernels' configurations depend on."""

from functools import cache
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver


class Gpu(NamedTuple):
    target: GPUTarget
    shared_memory: int  # bytes that one program may use
    processors: int


INTERPRETER = Gpu(GPUTarget("interpreter", 0, 32), shared_memory=64 * 1024, processors=4)


@cache
def gpu_of(device: torch.device) -> Gpu:
    with torch.cuda.device(device):
        target = driver.active.get_current_target()
    facts = driver.active.utils.get_device_properties(device.index)
    return Gpu(target, facts["max_shared_mem"], facts["multiprocessor_count"])
