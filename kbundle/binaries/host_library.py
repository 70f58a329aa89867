"""Finds the device code inside a file of any kind, such as a shared library or an object file."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from kbundle.binaries import elf, fatbin

_FATBIN = fatbin.MAGIC + b"\x01\x00\x10\x00"
"""A fatbin's magic, version and header size. The magic alone could occur in other data."""
_CUBIN = re.compile(re.escape(elf.MAGIC) + rb".{14}\xbe\x00.{44}", re.S)
_TABLES = struct.Struct("<32xQQ6xHHHH")
_PTX_KERNEL = re.compile(rb'//[^\n]*|/\*.*?\*/|"[^"\n]*"|\.entry\s+([\w$%]+)', re.S)
_FUNCTION, _ENTRY = 2, 0x10
_MALFORMED = ValueError, LookupError, struct.error


def kernels(image: bytes) -> set[str]:
    """Return the symbols of the kernels in host code, a fatbin, a cubin or PTX, for any target.

    A malformed part is skipped.
    """
    if not image.startswith((elf.MAGIC, fatbin.MAGIC)):
        return _in_ptx(image)
    found = set()
    for module in modules(image):
        with suppress(*_MALFORMED):
            found |= _in_cubin(module) if module.startswith(elf.MAGIC) else _in_ptx(module)
    return found


def modules(image: bytes) -> Iterator[bytes]:
    """Yield each cubin in `image`, unpacked, and the PTX of each fatbin that has no cubin."""
    for part in _parts(image):
        if part.startswith(elf.MAGIC):
            yield part
            continue
        with suppress(*_MALFORMED):
            # PTX is slow to read, and has the same kernels as the cubins that were made from it.
            yield from (member.unpack() for member in [*fatbin.cubins(part)] or fatbin.ptx(part))


def _parts(image: bytes) -> Iterator[bytes]:
    """Yield each fatbin in `image`, and each cubin outside a fatbin. That may be all of `image`."""
    position = 0
    while position < len(image):
        start = image.find(_FATBIN, position)
        cubin = _CUBIN.search(image, position, start if start >= 0 else len(image))
        if cubin:
            start = cubin.start()
            segments, sections, segment, count, section, total = _TABLES.unpack_from(cubin[0])
            size = max(segments + segment * count, sections + section * total)
        elif start >= 0:
            size = 16 + int.from_bytes(image[start + 8 : start + 16], "little")
        else:
            return
        is_whole = 0 < size <= len(image) - start
        if is_whole:
            yield image[start : start + size]
        position = start + (size if is_whole else 1)


def _in_cubin(cubin: bytes) -> set[str]:
    return {s.name for s in elf.Elf(cubin).symbols() if s.type == _FUNCTION and s.other & _ENTRY}


def _in_ptx(text: bytes) -> set[str]:
    return {name.decode() for name in _PTX_KERNEL.findall(text) if name}
