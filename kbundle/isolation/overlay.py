"""Gives a workload a mount namespace in which every file system has a throw-away layer on top.

The workload reads its own writes. A file system that cannot take such a layer is read-only.
"""

import errno
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from kbundle.isolation import supervisor
from kbundle.isolation.level import WRITES_KEY, Level, without_python_caches
from kbundle.isolation.linux import call
from kbundle.isolation.places import SHARED_MEMORY, Places

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _PRIVATE = 1 << 12, 1 << 13, 1 << 14, 1 << 17, 1 << 18
_AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = -100, 0x8000, struct.pack("4Q", 1, 0, 0, 0)

_KERNEL_FOLDERS = Path("/proc"), Path("/sys"), Path("/dev")
"""The Linux kernel's own file systems. They hold no user's files, apart from /dev/shm."""
_MOST_ENTRIES = 128
"""How many entries of a folder that contains a mount are considered for overlays of their own.

The entries that the workload's command and variables mention are considered in addition.
"""
_LIMITS = {
    errno.EROFS: "cannot write on a file system that takes no overlay, or beside a mount point",
    errno.EOVERFLOW: "cannot change what belongs to another user or group, unless it runs as root",
    errno.EXDEV: "cannot rename a folder that was there before, or move a file into `writes`, "
    "other than by copying, as shutil.move does",
    errno.EBUSY: "cannot remove or replace a mount point, or a path that `writes` names",
}


class Overlay(Level):
    name = "overlay"

    def __init__(self, places: Places) -> None:
        """Raise OSError at once in a container that forbids namespaces, which saves a fork."""
        super().__init__()
        call("unshare", 0)
        self.places, self._mounts = places, _mounts()
        self._above_mounts = {folder for point in self._mounts for folder in point.parents}
        self._on_the_way = {folder for path in places.named for folder in (path, *path.parents)}
        self._stage = places.scratch / "stage"
        self._numbers, self._is_privileged = count(), True

    def lets_write(self, folder: Path) -> bool:
        nearest = next(filter(os.path.exists, (folder, *folder.parents)))
        mount = next(filter(self._mounts.__contains__, (nearest, *nearest.parents)))
        is_covered = self._mounts[mount] and nearest not in self._above_mounts
        return is_covered or any(map(folder.is_relative_to, self.places.kept))

    def enter(self) -> list[int]:
        """Confine this process, and return the descriptors that `follow` takes."""
        try:
            call("unshare", _NEW_MOUNTS)
        except PermissionError:
            self._is_privileged = False
            _unshare_as_user()
        call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
        self._stage.mkdir()
        call("mount", "kbundle", str(self._stage), "tmpfs", 0, None)
        call("mount", None, str(self._stage), None, _UNBINDABLE, None)
        (self._stage / "root").mkdir()
        layers = self._open_layers()

        for point, is_writable in self._mounts.items():
            if os.path.lexists(point):
                self._cover(point, is_writable)
        for path in self.places.kept:
            self._bind(path)
        for path in _sockets():
            with suppress(OSError):  # Its server may have stopped since.
                self._bind(path)

        # After a plain `chroot`, the workload could make no user namespace of its own.
        os.chdir(self._stage / "root")
        call("mount", ".", "/", None, _MOVE, None)
        os.chroot(".")
        os.chdir(self.places.start)
        # A process can have one supervisor, and its container may have given it one.
        with suppress(OSError):
            if self.places.has_downloads:
                return [layers, supervisor.install()]
        return [layers]

    def follow(self, layers: int, listener: int | None = None) -> None:
        self._layers = layers
        if listener is not None:
            is_downloaded = self.places.is_downloaded
            self._supervisor = supervisor.Supervisor(listener, lambda path: not is_downloaded(path))

    def close(self) -> None:
        super().close()
        changed = []
        for lower in Path(f"/proc/self/fd/{self._layers}").glob("*/lower"):
            upper = lower.with_name("upper")
            for folder, _, names in os.walk(upper):
                real = lower.readlink() / os.path.relpath(folder, upper)
                changed += [real / name for name in names]
        os.close(self._layers)
        self.discarded = without_python_caches(changed)

    def explain(self, failure: str) -> Iterator[str]:
        for limit in (text for code, text in _LIMITS.items() if os.strerror(code) in failure):
            yield (
                f"A dry run's writes go to a throw-away overlay, which {limit}. Have the program "
                "write elsewhere. If made-up results may really replace what is there, add the "
                f"folder to {WRITES_KEY}."
            )

    def _open_layers(self) -> int:
        """Make the folder for the layers, enter it, and return a descriptor for it.

        The folder is a tmpfs if the disk's file system cannot hold an overlay's layers.
        """
        (layers := self.places.scratch / "layers").mkdir()
        os.chdir(layers)
        (trial := self.places.scratch / "trial").mkdir()
        try:
            self._mount_overlay(trial, trial)
        except OSError:
            call("mount", "kbundle", str(layers), "tmpfs", 0, None)
            os.chdir(layers)
            self._mount_overlay(trial, trial)
        return os.open(".", os.O_PATH)

    def _cover(self, path: Path, is_writable: bool) -> None:
        if path in _KERNEL_FOLDERS:
            self._bind(path)
        elif not (is_writable and self._try_overlay(path)):
            self._bind(path)
            call("mount_setattr", _AT_FDCWD, self._inside(path), _AT_RECURSIVE, _READ_ONLY, 32)
            if is_writable:
                self._cover_parts(path)

    def _cover_parts(self, folder: Path) -> None:
        """Put overlays on the subfolders of a folder that has a mount inside it.

        Without privileges, such a folder cannot take an overlay as a whole.
        """
        if folder not in self._above_mounts:
            return
        parts = {path for path in self._on_the_way if path.parent == folder != path}
        with suppress(OSError), os.scandir(folder) as entries:
            parts |= {Path(entry) for entry in islice(entries, _MOST_ENTRIES)}
        for part in parts - self._mounts.keys():
            if part in self._above_mounts:
                self._cover_parts(part)
            elif not os.path.islink(part) and (part in self._on_the_way or _may_change(part)):
                self._try_overlay(part)

    def _try_overlay(self, folder: Path) -> bool:
        with suppress(OSError):
            self._mount_overlay(folder, self._inside(folder))
            return True
        return False

    def _mount_overlay(self, folder: Path, target: str | Path) -> None:
        """Mount an overlay of `folder` at `target`.

        The mount options name a link to the folder, since a comma or a colon in its path would
        split them.
        """
        if not os.path.isdir(folder):
            raise NotADirectoryError
        (layer := Path(str(next(self._numbers)))).mkdir()
        (layer / "work").mkdir()
        (layer / "lower").symlink_to(folder)
        # The kernel copies no folder whose owner is unknown in the namespace, as root is to an
        # ordinary user. So those on the way to where the workload may write are made here.
        ahead = () if self._is_privileged else self._on_the_way
        inside = [path for path in ahead if folder in path.parents and os.path.isdir(path)]
        copies = {path: layer / "upper" / path.relative_to(folder) for path in (folder, *inside)}
        for path in sorted(copies):
            copies[path].mkdir()
        for path, copy in copies.items():
            _copy_permissions(path, copy)
        extra = "redirect_dir=on" if self._is_privileged else "userxattr"
        options = f"lowerdir={layer}/lower,upperdir={layer}/upper,workdir={layer}/work,{extra}"
        call("mount", "kbundle", str(target), "overlay", 0, f"{options},volatile")

    def _bind(self, path: Path) -> None:
        call("mount", str(path), self._inside(path), None, _BIND | _RECURSIVE, None)

    def _inside(self, path: Path) -> str:
        return f"{self._stage}/root{path}"


def _mounts() -> dict[Path, bool]:
    """Map each mount point to whether it is writable. A mount comes before those inside it."""
    found = {Path("/"): True, SHARED_MEMORY: True}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        _, _, _, _, escaped, options, *_ = line.split(b" ")
        text = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)
        point = Path(os.fsdecode(text))
        if point.is_relative_to(SHARED_MEMORY) or {*_KERNEL_FOLDERS}.isdisjoint(point.parents):
            found[point] = options.startswith(b"rw") and b" - autofs " not in line
    return dict(sorted(found.items()))


def _sockets() -> set[Path]:
    """List the Unix sockets that are in use on this machine, to be bound into the new root.

    Through an overlay a socket has another inode, on which no server listens. Name services need
    their sockets.
    """
    paths = set(re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes()))
    found = (Path(os.path.realpath(os.fsdecode(path))) for path in paths if os.path.exists(path))
    return set(filter(Path.is_socket, found))


def _may_change(folder: Path) -> bool:
    """Whether this user may write to the folder or its entries, so that it needs an overlay."""
    with suppress(OSError), os.scandir(folder) as entries:
        inside = islice(entries, _MOST_ENTRIES)
        return os.access(folder, os.W_OK) or any(os.access(entry, os.W_OK) for entry in inside)
    return False


def _copy_permissions(folder: Path, copy: Path) -> None:
    """Give the copy of a folder its owner and mode, or else the same rights for this user."""
    status = folder.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:
        mode = mode & ~stat.S_IWUSR | stat.S_IWUSR * os.access(folder, os.W_OK)
    copy.chmod(mode)


def _unshare_as_user() -> None:
    """Enter a mount namespace in a new user namespace, which allows mounts. Ids stay the same."""
    user, group, own = os.geteuid(), os.getegid(), Path(f"/proc/{os.getpid()}")
    if user:
        call("unshare", _NEW_MOUNTS | _NEW_USERS)
        (own / "setgroups").write_text("deny")
        (own / "uid_map").write_text(f"{user} {user} 1")
        (own / "gid_map").write_text(f"{group} {group} 1")
        return
    # Root keeps its rights over everybody's files, which only a process outside can grant.
    known = {path: path.read_text() for path in (own / "uid_map", own / "gid_map")}
    waiting, ready = os.pipe()
    if not (outsider := os.fork()):
        with suppress(BaseException):
            os.close(ready)
            os.read(waiting, 1)
            for path, ranges in known.items():
                path.write_text(re.sub(r"(\d+) +\d+ +", r"\1 \1 ", ranges))
            os._exit(0)
        os._exit(1)
    try:
        call("unshare", _NEW_MOUNTS | _NEW_USERS)
    finally:
        os.close(ready)
        _, status = os.waitpid(outsider, 0)
    if status:
        raise PermissionError(errno.EPERM, "a user namespace gets no rights")
