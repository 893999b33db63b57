"""drive.py STAND_IN: attention calls from this Python through its installed kernel library.

It needs no GPU. Tensors on the CPU pass for CUDA ones, and the stand-in driver takes the launches.
It imports only torch and the installed package, so a release can run it in each of its cells.
"""

import ctypes
import math
import sys

import torch

import flash_attn
from flash_attn.backends.native import Native, loader
from flash_attn.core import torch_compat
from flash_attn.dispatch import execute
from flash_attn_dist.device_code import sm_of
from flash_attn_dist.fingerprint import package_fingerprint
from flash_attn_dist.library import read_candidates
from flash_attn_dist.machine import Gpu
from flash_attn_dist.settings import Settings

STREAM = 0x7FFF_0000_5EED  # wider than the 32 bits of a `long` on Windows


def randn(*shape, grad=False):
    return torch.randn(*shape, 128).to(torch.bfloat16).requires_grad_(grad)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def dense():
    flash_attn.flash_attn_func(randn(2, 300, 8), randn(2, 300, 2), randn(2, 300, 2), causal=True)


def packed():
    offsets = ints(0, 200, 500)
    flash_attn.flash_attn_varlen_qkvpacked_func(randn(500, 3, 4), offsets, 300)


def paged_decode():
    """Two sequences might share a page, so their new rows are appended by a launch of its own."""
    flash_attn.flash_attn_with_kvcache(
        *(randn(2, 1, 8), randn(8, 256, 2), randn(8, 256, 2), randn(2, 1, 2), randn(2, 1, 2)),
        cache_seqlens=ints(1000, 900),
        block_table=ints(*range(8)).view(2, 4),
    )


def backward():
    out = flash_attn.flash_attn_qkvpacked_func(randn(1, 256, 3, 4, grad=True))
    out.backward(randn(1, 256, 4))


# With a part of the symbol of each kernel that it must launch.
CALLS = {
    dense: ["forward"],
    packed: ["forward"],
    paged_decode: ["append", "decode"],
    backward: ["forward", "backward"],
}


def aligned_like_cuda(empty):
    def allocate(*shape, **options):
        if options.get("dtype") is not torch.uint8:
            return empty(*shape, **options)
        room = empty(math.prod(shape) + 256, **options)
        return room[-room.data_ptr() % 256 :][: math.prod(shape)]

    return allocate


def install(path):
    torch.cuda.is_available()  # so that torch's own runtime does not meet the stand-in
    stand_in = ctypes.CDLL(path)
    stand_in.stand_in_events.restype = ctypes.c_char_p
    record = next(iter(read_candidates(Settings(), package_fingerprint()).values()))
    sm = 90 if "90a" in record.cubins else sm_of(record.cubins[0])
    shared_bytes = (227 if sm == 90 else 99) * 1024
    stand_in.stand_in_command(f"gpu {sm} 132 {shared_bytes} {50 << 20} 99000 0".encode())
    loader.gpu_of = lambda device: Gpu("stand-in", sm)
    torch.Tensor.get_device = lambda tensor: 0
    torch.empty = aligned_like_cuda(torch.empty)
    torch_compat.current_stream = lambda device: STREAM
    execute.select = lambda device, dtype: Native(device, "auto")
    return stand_in, record


def main(path):
    stand_in, record = install(path)
    for call, expected in CALLS.items():
        if call is backward and "BACKWARD" in record.disabled:
            continue
        call()
        events = [line.split() for line in stand_in.stand_in_events().decode().splitlines()]
        launches = [event for event in events if event[0] == "launch"]
        symbols = " ".join(launch[1] for launch in launches).lower()
        if not all(part in symbols for part in expected):
            sys.exit(f"{call.__name__} should launch {expected}, but launched: {symbols}")
        if {int(launch[3]) for launch in launches} != {STREAM}:
            sys.exit(f"{call.__name__} left the caller's stream")
        print(f"{call.__name__}: {len(launches)} launch(es)")


if __name__ == "__main__":
    main(*sys.argv[1:])
