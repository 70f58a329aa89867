"""Runs a command as on a machine that allows less than this one, or as another user.

    python -m tests.isolation.machines MACHINE[+user|+powerless] COMMAND...

MACHINE is a key of FORBIDDEN. `user` is an ordinary user, and `powerless` is root in a container.

A seccomp filter takes the features away, as a container's does, so kbundle has no switch for tests.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

from tests.project import ROOT

USER = 54321
_ARM = os.uname().machine == "aarch64"
_UNSHARE, _MOUNT, _LANDLOCK = (97, 40, 444) if _ARM else (272, 165, 444)
FORBIDDEN = {
    "full": {},
    "docker": {_UNSHARE: errno.EPERM},
    # Its AppArmor profile grants a user namespace, and no right in it.
    "ubuntu": {_MOUNT: errno.EACCES},
    "neither": {_UNSHARE: errno.EPERM, _LANDLOCK: errno.ENOSYS},
}
_libc = ctypes.CDLL(None, use_errno=True)


def on(machine, *command):
    return [sys.executable, "-m", "tests.isolation.machines", machine, *map(str, command)]


def check(result):
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def mount(source, target, kind=None, flags=0, options=None):
    words = [word and os.fsencode(word) for word in (source, target, kind, options)]
    check(_libc.mount(*words[:3], ctypes.c_ulong(flags), words[3]))


def own_mounts():
    check(_libc.unshare(0x20000))
    mount(None, "/", flags=1 << 14 | 1 << 18)


def forbid(calls):
    steps = [(0x20, 0, 0, 0)]
    for number, code in calls.items():
        steps += [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | code)]
    steps.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    check(_libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    check(_libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))))


def become_user():
    """Python and the checkout may be in folders that only root can enter, so those are opened."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)}
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 1}
    if closed:
        own_mounts()
    for folder in sorted(closed):
        inside = {path: os.open(path, os.O_PATH) for path in needed if folder in path.parents}
        mount("opened", folder, "tmpfs", options="mode=755")
        for path, descriptor in sorted(inside.items()):
            path.mkdir(parents=True, exist_ok=True)
            mount(f"/proc/self/fd/{descriptor}", path, flags=1 << 12)
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)


def main(name, *command):
    machine, *extras = name.split("+")
    # A tmpfs for each of these, so that the folder around it has a mount inside.
    if points := os.environ.pop("TEST_MOUNTS", None):
        own_mounts()
        for point in points.split(os.pathsep):
            mount("data", point, "tmpfs", options="mode=777")
    if "user" in extras and os.geteuid() == 0:
        become_user()
    if "powerless" in extras:
        check(_libc.prctl(24, ctypes.c_ulong(21)))  # Root without CAP_SYS_ADMIN.
    if FORBIDDEN[machine]:
        forbid(FORBIDDEN[machine])
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
