"""Reads the sections and symbols of a cubin's ELF file.

This uses `struct`, since pyelftools takes 50 ms over a cubin with CUB in it, and a folder may have
10,000 cubins.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

EXTRACT = "Take its cubins out with `cuobjdump -xelf all`, and name those."
"""The fix to show when a recipe names a file of host code in place of a cubin."""
MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<4sBBxxB7xHHIxxxxxxxxQQIxxHHHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBHQQ")
_CUDA, _RELOCATABLE, _EXTENDED = 190, 1, 0xFFFF
_WITH_BYTES = (1, 2, 3, 7, 0x70000000)
"""The section types that have bytes in the file: code and data, symbols, strings, notes and
attributes. Other types may only reserve memory."""


class Section(NamedTuple):
    offset: int = 0
    size: int = 0


class Symbol(NamedTuple):
    name: str
    type: int
    other: int
    section: str
    size: int


class Elf:
    """A parsed cubin. Anything but a whole cubin raises ValueError, LookupError or struct.error."""

    def __init__(self, image: bytes) -> None:
        if not image.startswith(MAGIC):
            raise ValueError("it is no ELF file")
        self._image = image
        require(len(image), _HEADER.size)
        _, bits, _, abi, kind, machine, version, *rest = _HEADER.unpack_from(image)
        segments, table, flags, segment_size, segment_count, _, count, names = rest
        if machine != _CUDA or bits != 2:
            raise ValueError("it holds code for another kind of processor")
        self.abi: int = abi
        self.version: int = version
        self.flags: int = flags
        self.relocatable: bool = kind == _RELOCATABLE
        require(len(image), table + _SECTION.size, segments + segment_size * segment_count)
        *_, large_count, large_names = _SECTION.unpack_from(image, table)
        require(len(image), end := table + (count or large_count) * _SECTION.size)
        rows = list(_SECTION.iter_unpack(image[table:end]))
        require(
            len(image), *(start + size for _, kind, start, size, _ in rows if kind in _WITH_BYTES)
        )
        strings = rows[large_names if names == _EXTENDED else names][2]
        self._names = [self._text(strings + row[0]) for row in rows]
        self.sections = {n: Section(*row[2:4]) for n, row in zip(self._names, rows, strict=True)}

    def data(self, section: str) -> bytes:
        """Return a section's bytes, which are empty if there is no such section."""
        offset, size = self.sections.get(section, Section())
        return self._image[offset : offset + size]

    def symbols(self) -> Iterator[Symbol]:
        strings = self.sections[".strtab"].offset
        for name, info, other, index, _, size in _SYMBOL.iter_unpack(self.data(".symtab")):
            section = self._names[index] if index < len(self._names) else ""
            yield Symbol(self._text(strings + name), info & 0xF, other, section, size)

    def _text(self, start: int) -> str:
        return self._image[start : self._image.index(0, start)].decode()


def require(size: int, *ends: int) -> None:
    """Raise ValueError if a file of `size` bytes stops short of any of these offsets."""
    if (end := max(ends, default=0)) > size:
        raise ValueError(f"it is truncated: it has {size:,} bytes of {end:,}")


def capability(image: bytes) -> int:
    """Return the compute capability in a cubin's header, even if the rest is damaged, or else 0."""
    if len(image) < _HEADER.size or not image.startswith(MAGIC) or is_host_code(image):
        return 0
    header = _HEADER.unpack_from(image)
    abi, flags = header[3], header[9]
    return int(flags if abi < 8 else flags >> 8) & 0xFF


def is_host_code(image: bytes) -> bool:
    return image.startswith(MAGIC) and image[18:20] not in (b"", _CUDA.to_bytes(2, "little"))
