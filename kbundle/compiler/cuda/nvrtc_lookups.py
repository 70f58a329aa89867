"""Logs every path that NVRTC tries, by intercepting its calls into the C library.

NVRTC has no option for this. A list of the files that it read would not do, since a path that was
tried and not found decides the outcome too.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from elftools.elf.elffile import ELFFile

from kbundle.compiler.sandbox import ROOT

_PATH_ARGUMENT = {
    **dict.fromkeys(("fopen", "fopen64", "open", "open64", "stat", "stat64"), 0),
    **dict.fromkeys(("__xstat", "__xstat64"), 1),
}
_Function = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 4, use_errno=True)
_tried: set[bytes] = set()


@contextmanager
def watching(library: str) -> Iterator[set[str]]:
    """Yield a set that is filled, when the block ends, with the paths that NVRTC tried."""
    _install(library)
    _tried.clear()
    paths: set[str] = set()
    yield paths
    paths.update(map(os.fsdecode, _tried))


@cache
def _install(library: str) -> list[Any]:
    """Redirect the library's file calls. The callbacks are returned only to keep them alive."""
    libc, stand_ins = ctypes.CDLL(None), []
    # A handle is the library's link map, which starts with the address that it is loaded at.
    base = ctypes.c_size_t.from_address(ctypes.CDLL(library)._handle).value
    for name, offset in _imports(library):
        slot = ctypes.c_void_p.from_address(address := base + offset)
        original = _Function(slot.value or 0)
        stand_ins.append(stand_in := _stand_in(original, _PATH_ARGUMENT[name]))
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE)
        slot.value = ctypes.cast(stand_in, ctypes.c_void_p).value
    return stand_ins


def _imports(library: str) -> Iterator[tuple[str, int]]:
    """Yield each intercepted function, with the offset at which the library keeps its address."""
    with open(library, "rb") as file:
        elf: Any = ELFFile(file)
        relocations = elf.get_section_by_name(".rela.plt")
        symbols = elf.get_section(relocations["sh_link"])
        for relocation in relocations.iter_relocations():
            if (name := symbols.get_symbol(relocation["r_info_sym"]).name) in _PATH_ARGUMENT:
                yield name, relocation["r_offset"]


def _stand_in(original: Any, position: int) -> Any:
    root = os.fsencode(ROOT)

    def call(*arguments: Any) -> Any:
        _tried.add(path := ctypes.string_at(arguments[position]))
        # The snapshot's copy of a file that a source names by its absolute path.
        if path[:1] == b"/" and not path.startswith(b"/proc/") and os.path.isfile(root + path):
            return original(*arguments[:position], root + path, *arguments[position + 1 :])
        return original(*arguments)

    return _Function(call)
