"""Loads the kernel library that serves a GPU."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from flash_attn.backends.native import abi
from flash_attn_dist import remedies
from flash_attn_dist.errors import Problem
from flash_attn_dist.library import find_library
from flash_attn_dist.machine import Gpu, loaded_driver


def gpu_of(device: torch.device) -> Gpu:
    """The name and architecture of a CUDA device."""
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, 10 * properties.major + properties.minor)


@cache
def library_for(device: torch.device) -> ctypes.CDLL:
    """The loaded library for a CUDA device."""
    return load(find_library(gpu_of(device), loaded_driver()).path)


@cache
def load(path: Path) -> ctypes.CDLL:
    """Open one library file."""
    try:
        library = ctypes.CDLL(str(path.absolute()))
    except OSError as error:
        raise Problem(f"cannot load {path}", str(error), fix=remedies.rebuild()) from None
    if (version := library.fa_abi_version()) != abi.VERSION:
        raise Problem(
            f"{path} has version {version} of the C interface, not {abi.VERSION}",
            fix=remedies.rebuild(),
        )
    library.fa_last_error.restype = ctypes.c_char_p
    return library
