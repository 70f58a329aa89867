"""Takes the cubins out of a fatbin. Its layout is undocumented, so tests use NVIDIA's tools."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import zstandard

from kbundle.binaries.elf import require
from kbundle.system.files import MAX_INPUT

MAGIC = struct.pack("<I", 0xBA55ED50)
_HEADER = struct.Struct("<4s2xHQ")
_MEMBER = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _CUBIN, _LZ4, _ZSTD = 1, 2, 0x2000, 0x8000


class Member(NamedTuple):
    sm: int
    unpack: Callable[[], bytes]


def cubins(data: bytes) -> Iterator[Member]:
    """Yield the cubins in a fatbin, or in several fatbins in a row.

    Malformed data raises ValueError, here or from a member's `unpack`.
    """
    return _of_kind(_CUBIN, data)


def ptx(data: bytes) -> Iterator[Member]:
    """Yield the members that are PTX text, in the same way as `cubins`."""
    return _of_kind(_PTX, data)


def _of_kind(wanted: int, data: bytes) -> Iterator[Member]:
    start = 0
    while start < len(data):
        require(len(data), start + _HEADER.size)
        magic, header, size = _HEADER.unpack_from(data, start)
        if magic != MAGIC or header < _HEADER.size:
            raise ValueError(f"no fatbin starts at byte {start:,}")
        require(len(data), end := start + header + size)
        yield from _members(wanted, data, start + header, end)
        start = len(data) - len(data[end:].lstrip(b"\0"))


def _members(wanted: int, data: bytes, start: int, end: int) -> Iterator[Member]:
    while start < end:
        require(end, start + _MEMBER.size)
        kind, header, padded, packed, sm, flags, size = _MEMBER.unpack_from(data, start)
        if header < _MEMBER.size or size > MAX_INPUT:
            raise ValueError(f"the member at byte {start:,} is malformed")
        payload, start = start + header, start + header + padded
        require(end, start)
        if kind == wanted and flags & (_LZ4 | _ZSTD):
            yield Member(sm, partial(_unpack, data[payload : payload + packed], flags, size))
        elif kind == wanted:
            yield Member(sm, partial(bytes, memoryview(data)[payload:start]))


def _unpack(packed: bytes, flags: int, size: int) -> bytes:
    import cramjam  # Imported late, since only compressed fatbins need it.

    try:
        if flags & _LZ4:
            return bytes(cramjam.lz4.decompress_block(packed, output_len=size))
        return zstandard.ZstdDecompressor().stream_reader(packed).read(size)
    except (cramjam.DecompressionError, zstandard.ZstdError) as error:
        raise ValueError(f"a member does not unpack ({error})") from None
