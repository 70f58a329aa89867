"""Makes the system calls that Python has no function for. A failed call raises OSError."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

Numbers = tuple[int, int | None]
"""A system call's number on x86-64, and on AArch64 if it exists there."""

_NUMBERS: dict[str, Numbers] = {
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "prctl": (157, 167),
    "seccomp": (317, 277),
    "unshare": (272, 97),
}
ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(os.uname().machine)
"""seccomp's id for this machine's architecture, or None if its call numbers are not known here."""


def native(numbers: Numbers) -> int | None:
    return numbers[os.uname().machine == "aarch64"] if ARCHITECTURE else None


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Make a system call. Bytes are passed by address, and so is text, as a C string."""
    words = (os.fsencode(word) if isinstance(word, str) else word for word in arguments)
    number = native(_NUMBERS[name]) or -1
    result: int = _libc.syscall(
        *(ctypes.c_long(word) if isinstance(word, int) else word for word in (number, *words))
    )
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
    return result
