"""Packs CUDA 12's GPU code tighter, which makes its wheels a sixth smaller.

Drivers before 550 read only LZ4, and nvcc uses its fastest encoder. The thorough one writes the
same format. CUDA 13 uses Zstandard, and is left as it is.
"""

from __future__ import annotations

import struct

import lz4.block

from flash_attn_dist.build.gpu_code import GpuCode

# Of an entry's header: the bytes of its code without padding, its flags, and the bytes unpacked.
_PACKED, _FLAGS, _UNPACKED = struct.Struct("<16xI"), struct.Struct("<40xQ"), struct.Struct("<56xQ")
_IS_LZ4 = 0x2000


def _recompress(header: bytes, code: bytes) -> tuple[bytes, bytes]:
    if not _FLAGS.unpack_from(header)[0] & _IS_LZ4:
        return header, code
    [packed], [unpacked] = _PACKED.unpack_from(header), _UNPACKED.unpack_from(header)
    content = lz4.block.decompress(code[:packed], uncompressed_size=unpacked)
    code = lz4.block.compress(content, mode="high_compression", store_size=False)
    return header[:16] + len(code).to_bytes(4, "little") + header[_PACKED.size :], code


def recompressed(code: GpuCode) -> GpuCode:
    return code.with_entries(_recompress)
