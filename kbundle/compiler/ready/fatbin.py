"""Takes the cubins out of a fatbin. Its layout is undocumented, so tests use NVIDIA's tools."""

import struct
from collections.abc import Iterator

import zstandard

from kbundle.system.files import MAX_INPUT

MAGIC = struct.pack("<I", 0xBA55ED50)
_HEADER = struct.Struct("<4s2xHQ")
_MEMBER = struct.Struct("<H2xIQI20xQ8xQ")
_CUBIN, _LZ4, _ZSTD = 2, 0x2000, 0x8000


def cubins(data: bytes) -> Iterator[bytes]:
    """A library's section is several fatbins in a row. Raises ValueError."""
    start = 0
    while start < len(data):
        _require(start + _HEADER.size, len(data))
        magic, header, size = _HEADER.unpack_from(data, start)
        if magic != MAGIC or header < _HEADER.size:
            raise ValueError(f"no fatbin starts at byte {start:,}")
        _require(end := start + header + size, len(data))
        yield from _members(data, start + header, end)
        start = len(data) - len(data[end:].lstrip(b"\0"))


def _members(data: bytes, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        _require(start + _MEMBER.size, end)
        kind, header, padded, packed, flags, size = _MEMBER.unpack_from(data, start)
        if header < _MEMBER.size or size > MAX_INPUT:
            raise ValueError(f"the member at byte {start:,} is malformed")
        payload, start = start + header, start + header + padded
        _require(start, end)
        if kind == _CUBIN and flags & (_LZ4 | _ZSTD):
            yield _unpack(data[payload : payload + packed], flags, size)
        elif kind == _CUBIN:
            yield data[payload:start]


def _unpack(packed: bytes, flags: int, size: int) -> bytes:
    import cramjam  # Late, since only fatbins from before CUDA 13 need it.

    try:
        if flags & _LZ4:
            return bytes(cramjam.lz4.decompress_block(packed, output_len=size))
        return zstandard.ZstdDecompressor().stream_reader(packed).read(size)
    except (cramjam.DecompressionError, zstandard.ZstdError) as error:
        raise ValueError(f"a member does not unpack ({error})") from None


def _require(end: int, size: int) -> None:
    if end > size:
        raise ValueError(f"it is truncated: it has {size:,} bytes of {end:,}")
