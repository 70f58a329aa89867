"""Sees each system call by which a workload would change a file, and denies it or lets it go on.

Landlock does not guard a file's mode, owner, times or attributes, nor its length before Linux 6.2,
and it does not say what it denied. Nor can a mount let a store gain files and keep the old ones
safe. So a seccomp filter sends such calls here, to kbundle's process.
"""

import ctypes
import errno
import fcntl
import os
import re
import select
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kbundle.isolation.linux import ARCHITECTURE, Numbers, call, native
from kbundle.system.versions import release

_CALLS: dict[str, tuple[str, Numbers]] = {
    "chmod": ("p", (90, None)),
    "chown": ("p", (92, None)),
    "creat": ("p", (85, None)),
    "fchmod": ("d", (91, 52)),
    "fchmodat": ("dp", (268, 53)),
    "fchmodat2": ("dp-f", (452, 452)),
    "fchown": ("d", (93, 55)),
    "fchownat": ("dp--f", (260, 54)),
    "file_setattr": ("dp--f", (469, 469)),
    "fremovexattr": ("d", (199, 16)),
    "fsetxattr": ("d", (190, 7)),
    "futimesat": ("dp", (261, None)),
    "lchown": ("l", (94, None)),
    "link": ("-n", (86, None)),
    "linkat": ("--dn", (265, 37)),
    "lremovexattr": ("l", (198, 15)),
    "lsetxattr": ("l", (189, 6)),
    "mkdir": ("n", (83, None)),
    "mkdirat": ("dn", (258, 34)),
    "mknod": ("n", (133, None)),
    "mknodat": ("dn", (259, 33)),
    "open": ("po", (2, None)),
    "openat": ("dpo", (257, 56)),
    "removexattr": ("p", (197, 14)),
    "removexattrat": ("dpf", (466, 466)),
    "rename": ("ll", (82, None)),
    "renameat": ("dldl", (264, 38)),
    "renameat2": ("dldl", (316, 276)),
    "rmdir": ("l", (84, None)),
    "setxattr": ("p", (188, 5)),
    "setxattrat": ("dpf", (463, 463)),
    "symlink": ("-n", (88, None)),
    "symlinkat": ("-dn", (266, 36)),
    "truncate": ("p", (76, 45)),
    "unlink": ("l", (87, None)),
    "unlinkat": ("dl", (263, 35)),
    "utime": ("p", (132, None)),
    "utimensat": ("dp-f", (280, 88)),
    "utimes": ("p", (235, None)),
}
"""The system calls that change files, each with its signature and its numbers.

A signature has a letter for each argument that matters. `d` is a descriptor, `p` a path, `l` a path
whose last link is not followed, and `n` a path that must be new. `o` has the flags of `open`, and
`f` may have AT_SYMLINK_NOFOLLOW.
"""
_SIGNATURES = {number: text for text, both in _CALLS.values() if (number := native(both))}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD, _AT_NO_FOLLOW = -100, 0x100

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST = struct.Struct("QI4xi12x6Q")


def install() -> int:
    """Filter this process's calls, and return the descriptor on which they arrive."""
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, ARCHITECTURE), _ALLOW, (_LOAD, 0, 0, 0)]
    for number, signature in _SIGNATURES.items():
        then = [_NOTIFY]
        if "o" in signature:
            flags = _LOAD, 0, 0, 16 + 8 * signature.index("o")
            then = [flags, (_IF_ANY_BIT, 0, 1, _WRITING), _NOTIFY, _ALLOW]
        steps += [(_IF_EQUAL, 0, len(then), number), *then]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in [*steps, _ALLOW]))
    program = struct.pack("HP", len(steps) + 1, ctypes.addressof(code))
    # Before Linux 5.19, a signal can make a call fail with EINTR while it is judged.
    is_recent = release(os.uname().release) >= (5, 19)
    return call("seccomp", _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE * is_recent, program)


class Supervisor:
    """Allows or denies the filtered calls, on its own thread. After `stop`, they all fail."""

    def __init__(self, listener: int, lets_write: Callable[[Path], bool]) -> None:
        self.denied: dict[Path, None] = {}
        """The paths that were denied, in the order in which they were first tried."""
        self._listener, self._lets_write, self._stopping = listener, lets_write, os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        os.eventfd_write(self._stopping, 1)
        self._thread.join()
        os.close(self._listener)
        os.close(self._stopping)

    def _serve(self) -> None:
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        events.register(self._stopping, select.POLLIN)
        while events.poll() == [(self._listener, select.POLLIN)]:
            with suppress(OSError):  # The caller may be killed at any moment.
                fcntl.ioctl(self._listener, _RECEIVE, request := bytearray(_REQUEST.size))
                ticket, thread, number, *arguments = _REQUEST.unpack(request)
                error = self._judge(thread, _SIGNATURES[number], arguments)
                answer = struct.pack("QqiI", ticket, 0, -error, 0 if error else _CONTINUE)
                fcntl.ioctl(self._listener, _SEND, answer)

    def _judge(self, thread: int, signature: str, arguments: Sequence[int]) -> int:
        """Return the errno that a call must fail with, or 0 to let it go on."""
        try:
            paths = [*_changed_by(f"/proc/{thread}", signature, arguments)]
        except (OSError, ValueError, OverflowError):
            return errno.EACCES
        denied = dict.fromkeys(path for path in paths if not self._lets_write(path))
        self.denied |= denied
        return errno.EACCES if denied else 0


def _changed_by(caller: str, signature: str, arguments: Sequence[int]) -> Iterator[Path]:
    """Yield the paths that a call would change.

    A path is left out if the call will fail on it anyway, so that the call keeps its own error.
    """
    given = dict(zip(signature, arguments, strict=False))
    creates = given.get("o", 0) & os.O_CREAT or signature.count("l") == 2
    start = f"{caller}/cwd"
    for letter, value in zip(signature, arguments, strict=False):
        if letter == "d":
            descriptor = ctypes.c_int(value).value
            start = f"{caller}/cwd" if descriptor == _AT_FDCWD else f"{caller}/fd/{descriptor}"
        if letter not in "pln" and signature != "d":
            continue
        name = _text_at(caller, value) if value and letter != "d" else ""
        path = os.path.join(start, re.sub(r"^/(proc/(thread-)?self|dev(?=/fd/))", caller, name))
        folder, last = os.path.split(path.rstrip("/"))
        if not name or (letter == "p" and not given.get("f", 0) & _AT_NO_FOLLOW):
            real = name if name.startswith("/dev/std") else os.path.realpath(path)
        else:
            real = os.path.normpath(os.path.join(os.path.realpath(folder), last))
        if creates or os.path.lexists(real) != (letter == "n"):
            yield Path(real)


def _text_at(caller: str, address: int) -> str:
    with open(f"{caller}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
