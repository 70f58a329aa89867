"""Finds what host code needs of the machine that loads it, and whether this machine has that."""

import ctypes
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbundle.model.builds import Inputs, this_machine
from kbundle.system.versions import ABSENT, installed_version, release

PYTHON_NEEDS = ("Python", "torch")
"""The needs that depend on the Python environment. The others depend only on the machine."""
_CXX = "libstdc++.so.6"


def needs(image: bytes) -> Inputs:
    """Return what a shared library, program or object file needs, as its build's `environment`."""
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(image))
    strings = section.data().split(b"\0") if (section := elf.get_section_by_name(".dynstr")) else ()
    names, machine = {name.decode(errors="replace") for name in strings}, this_machine()
    found = {"the processor": machine["the processor"]}
    if glibc := _newest("GLIBC", names):
        found["glibc"] = glibc.removeprefix("GLIBC_")
    if versions := [*filter(None, (_newest(kind, names) for kind in ("CXXABI", "GLIBCXX")))]:
        found["libstdc++"] = " ".join(versions)
    if any(name.startswith("PyInit_") for name in names):
        found["Python"] = machine["Python"]
    if not names.isdisjoint(("libc10.so", "libtorch_cpu.so", "libtorch.so")):
        found["torch"] = _torch()
    return found


def unmet(environment: Inputs) -> list[str]:
    return [*_unmet(environment)]


def _unmet(environment: Inputs) -> Iterator[str]:
    for label, needed in environment.items():
        if label == "glibc":
            if release(here := _glibc()) < release(needed):
                yield f"glibc is too old (needs {needed}, now {here})"
        elif label == "libstdc++":
            library = _cxx_library()
            if lacking := [name for name in needed.split() if f"{name}\0".encode() not in library]:
                yield f"libstdc++ is too old (needs {' and '.join(lacking)})"
        elif (here := _torch() if label == "torch" else this_machine().get(label, "")) != needed:
            yield f"{label} differs (shipped {needed}, now {here or ABSENT})"


def _newest(kind: str, names: set[str]) -> str | None:
    versions = (name for name in names if re.fullmatch(rf"{kind}_[\d.]+", name))
    return max(versions, key=lambda name: release(name, 3), default=None)


def _torch() -> str:
    """Return torch's version without the part after `+`, which only names its package index."""
    return installed_version("torch").partition("+")[0]


def _glibc() -> str:
    with suppress(OSError, ValueError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or ABSENT).rpartition(" ")[2]
    return ABSENT


def _cxx_library() -> bytes:
    with suppress(OSError):
        ctypes.CDLL(_CXX)
        if found := re.search(rb"/.*/libstdc\+\+\.so.*", Path("/proc/self/maps").read_bytes()):
            return Path(os.fsdecode(found[0])).read_bytes()
    return b""
