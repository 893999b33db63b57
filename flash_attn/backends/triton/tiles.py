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

# Hopper and later data-centre GPUs. Up to 256, the fastest of those timed on an H100 or an H200.
_227_KB = {
    64: Tiles(
        forward=Tile(128, 128, warps=4, stages=3),
        decode=Tile(16, 64, warps=4, stages=3),
        queries=Tile(128, 64, warps=4, stages=3),
        keys=Tile(128, 32, warps=4, stages=3),
    ),
    128: Tiles(
        forward=Tile(128, 64, warps=8, stages=3),
        decode=Tile(16, 64, warps=4, stages=3),
        queries=Tile(128, 64, warps=8, stages=3),
        keys=Tile(128, 64, warps=8, stages=3),
    ),
    256: Tiles(
        forward=Tile(128, 64, warps=8, stages=2),
        decode=Tile(16, 32, warps=4, stages=3),
        queries=Tile(128, 32, warps=8, stages=3),
        keys=Tile(128, 64, warps=8, stages=2),
        keys_twice=True,
    ),
    512: Tiles(
        forward=Tile(64, 32, warps=8, stages=2),
        decode=Tile(16, 32, warps=4, stages=2),
        queries=Tile(32, 32, warps=8, stages=1),
        keys=Tile(32, 32, warps=8, stages=1),
        keys_twice=True,
    ),
}
# The other tables are untimed: they are large tiles that spill few registers or none.
_99_KB = {
    64: Tiles(
        forward=Tile(128, 64, warps=4, stages=3),
        decode=Tile(16, 64, warps=4, stages=3),
        queries=Tile(64, 64, warps=4, stages=3),
        keys=Tile(64, 32, warps=4, stages=3),
    ),
    128: Tiles(
        forward=Tile(128, 32, warps=8, stages=3),
        decode=Tile(16, 64, warps=4, stages=3),
        queries=Tile(64, 32, warps=4, stages=3),
        keys=Tile(64, 32, warps=4, stages=2),
    ),
    256: Tiles(
        forward=Tile(64, 32, warps=4, stages=2),
        decode=Tile(16, 32, warps=4, stages=3),
        queries=Tile(64, 16, warps=4, stages=2),
        keys=Tile(64, 16, warps=4, stages=2),
        keys_twice=True,
    ),
    512: Tiles(
        forward=Tile(32, 16, warps=8, stages=2),
        decode=Tile(16, 16, warps=4, stages=2),
        queries=Tile(16, 16, warps=8, stages=1),
        keys=Tile(16, 16, warps=8, stages=1),
        keys_twice=True,
    ),
}
# Radeon GPUs and NVIDIA's before sm_80, whose lanes must hold whole rows of both operands.
_64_KB = {
    64: Tiles(
        forward=Tile(64, 16, warps=4, stages=1),
        decode=Tile(16, 32, warps=4, stages=1),
        queries=Tile(32, 16, warps=4, stages=1),
        keys=Tile(32, 16, warps=4, stages=1),
    ),
    128: Tiles(
        forward=Tile(32, 16, warps=4, stages=1),
        decode=Tile(16, 16, warps=4, stages=1),
        queries=Tile(32, 16, warps=4, stages=1),
        keys=Tile(32, 16, warps=4, stages=1),
        keys_twice=True,
    ),
    256: Tiles(
        forward=Tile(32, 16, warps=8, stages=1),
        decode=Tile(16, 16, warps=8, stages=1),
        queries=Tile(16, 16, warps=8, stages=1),
        keys=Tile(16, 16, warps=8, stages=1),
        keys_twice=True,
    ),
    512: Tiles(
        forward=Tile(16, 16, warps=8, stages=1),
        decode=Tile(16, 16, warps=8, stages=1),
        queries=Tile(16, 16, warps=8, stages=1),
        keys=Tile(16, 16, warps=8, stages=1),
        keys_twice=True,
    ),
}
# AMD Instinct: a wave has 64 lanes, each with 512 registers, but shared memory is only 64 KB.
_WIDE_WAVES = {
    64: Tiles(
        forward=Tile(128, 64, warps=4, stages=1),
        decode=Tile(16, 64, warps=4, stages=1),
        queries=Tile(128, 32, warps=4, stages=1),
        keys=Tile(128, 32, warps=4, stages=1),
    ),
    128: Tiles(
        forward=Tile(128, 64, warps=4, stages=1),
        decode=Tile(16, 64, warps=4, stages=1),
        queries=Tile(128, 32, warps=4, stages=1),
        keys=Tile(64, 32, warps=4, stages=1),
    ),
    256: Tiles(
        forward=Tile(64, 32, warps=4, stages=1),
        decode=Tile(16, 32, warps=4, stages=1),
        queries=Tile(64, 32, warps=4, stages=1),
        keys=Tile(64, 16, warps=4, stages=1),
    ),
    512: Tiles(
        forward=Tile(32, 16, warps=4, stages=1),
        decode=Tile(16, 16, warps=4, stages=1),
        queries=Tile(16, 16, warps=4, stages=1),
        keys=Tile(16, 16, warps=4, stages=1),
        keys_twice=True,
    ),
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


def with_room_for_bias(tiles: Tiles) -> Tiles:
    """A tile of the bias takes registers and shared memory, so the tiles of scores are smaller."""
    forward, decode, queries, keys = (
        tile._replace(owned=min(tile.owned, 16 * tile.warps), streamed=min(tile.streamed, 64))
        for tile in tiles[:4]
    )
    return Tiles(forward, decode, queries, keys, tiles.keys_twice)


def with_room_for_qv(tiles: Tiles) -> Tiles:
    """The tables leave room for qv only beside a q of at most 64 columns."""
    forward, decode, queries, keys = (with_rows(tile, tile.owned // 2) for tile in tiles[:4])
    return Tiles(forward, decode, queries, keys, tiles.keys_twice)


def with_room_to_scatter(tile: Tile, width: int) -> Tile:
    """To add to dk and dv, the kernel holds its queries a second time, in another layout."""
    return with_rows(tile, 16 * _KB // width)


def with_rows(tile: Tile, rows: int) -> Tile:
    """The tile with no more owned rows than hold so many. A product needs 16."""
    return tile._replace(owned=min(tile.owned, max(16, 1 << (int(rows) - 1).bit_length())))
