"""How large each kernel's tiles are, by rule from the GPU's shared memory and wave size."""

from typing import NamedTuple

from flash_attn.backends.triton.gpu import Gpu

_KB = 1024


class Tile(NamedTuple):
    owned: int  # rows whose results a program sums
    streamed: int  # rows that pass it in each step
    warps: int
    stages: int  # steps whose loads are in flight


class Tiles(NamedTuple):
    forward: Tile
    decode: Tile  # the forward pass of a few queries
    queries: Tile  # the backward pass's two kernels
    keys: Tile
    keys_twice: bool = False  # dk and dv together would not fit the registers


# Each table goes by the width of a head.
_227_KB = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(16, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(128, 128, 8, 3), Tile(16, 64, 4, 3), Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
    256: Tiles(
        Tile(128, 64, 8, 2), Tile(16, 32, 4, 3), Tile(128, 32, 8, 3), Tile(128, 32, 8, 2), True
    ),
}
_99_KB = {
    64: Tiles(Tile(128, 64, 4, 3), Tile(16, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 3), Tile(16, 64, 4, 3), Tile(64, 32, 4, 3), Tile(64, 32, 4, 2)),
    256: Tiles(
        Tile(64, 32, 4, 2), Tile(16, 32, 4, 3), Tile(64, 16, 4, 2), Tile(64, 16, 4, 2), True
    ),
}
_64_KB = {
    64: Tiles(Tile(64, 16, 4, 1), Tile(16, 32, 4, 1), Tile(32, 16, 4, 1), Tile(32, 16, 4, 1)),
    128: Tiles(
        Tile(32, 16, 4, 1), Tile(16, 16, 4, 1), Tile(32, 16, 4, 1), Tile(32, 16, 4, 1), True
    ),
    256: Tiles(
        Tile(32, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1), True
    ),
}
_WIDE_WAVES = {
    64: Tiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 1), Tile(128, 32, 4, 1), Tile(128, 32, 4, 1)),
    128: Tiles(Tile(128, 64, 4, 1), Tile(16, 64, 4, 1), Tile(128, 32, 4, 1), Tile(64, 32, 4, 1)),
    256: Tiles(Tile(64, 32, 4, 1), Tile(16, 32, 4, 1), Tile(64, 32, 4, 1), Tile(64, 16, 4, 1)),
}


def width_of(dim: int) -> int:
    """The columns of a tile that holds heads of this size."""
    return max(64, 1 << (dim - 1).bit_length())


def tiles_for(gpu: Gpu, width: int) -> Tiles:
    if gpu.target.warp_size == 64:
        return _WIDE_WAVES[width]
    if gpu.shared_memory >= 227 * _KB:
        return _227_KB[width]
    return (_99_KB if gpu.shared_memory >= 99 * _KB else _64_KB)[width]
