"""float8_e4m3fn by integer arithmetic on bytes, since most GPUs have no instructions for it."""

from typing import NamedTuple

import triton
import triton.language as tl

from flash_attn.backends.triton.kernels.memory import read

_NAN = tl.constexpr(0x7F)
_LARGEST = tl.constexpr(448.0)
_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


class Descale(NamedTuple):
    """A factor for each sequence and KV head of an FP8 cache; 1 if the array is null."""

    factors: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor


class Descales(NamedTuple):
    k: Descale
    v: Descale


@triton.jit
def factor(descale: Descale, sequence: tl.tensor, head: tl.tensor, real: tl.tensor) -> tl.tensor:
    index = sequence * descale.sequence_stride + head * descale.head_stride
    return read(descale.factors, index, real, 1.0)


@triton.jit
def widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes as numbers of a 16-bit type, exactly. A tile of any other type stays as it is."""
    if tile.dtype == tl.uint8:
        byte = tile.to(tl.int32)
        # Moved into fp16's fields, the number is 2^8 too small, whether it is normal or not.
        bits = tl.where(byte & _NAN == _NAN, 0x7E00, (byte & 0x80) << 8 | (byte & 0x7F) << 7)
        tile = (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(dtype)
    return tile


@triton.jit
def quantize(tile: tl.tensor, descale: tl.tensor) -> tl.tensor:
    """The bytes of tile / descale, saturated and rounded to nearest even."""
    quotient = tl.div_rn(tile.to(tl.float32), tl.zeros(tile.shape, tl.float32) + descale)
    size = tl.minimum(tl.abs(quotient), _LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    # Round away 20 of the 23 mantissa bits, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # The last bit of 2^14 in fp32 is worth 2^-9, as that of a subnormal is.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    byte = tl.where(size < _SMALLEST_NORMAL, subnormal, normal)
    sign = quotient.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(quotient != quotient, _NAN, byte) | sign).to(tl.uint8)
