"""Makes all but a few places read-only for a workload. This needs no namespace and no privilege."""

import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from kbundle.isolation import supervisor
from kbundle.isolation.level import Level
from kbundle.isolation.linux import call
from kbundle.isolation.places import SHARED_MEMORY, Places

_WRITE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_KERNEL_FOLDERS = Path("/dev"), Path("/proc")


class Landlock(Level):
    name = "landlock"
    _advice = (
        "This machine allows no mount namespace, in which such writes would be thrown away. Have "
        "the program write under $TMPDIR."
    )

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.places = places
        self._shared: set[Path] = set()
        """The entries that the workload added to /dev/shm. All other entries are the user's."""

    def lets_write(self, path: Path) -> bool:
        way = [path, *path.parents]
        if any(kept in way for kept in self.places.kept):
            return not self.places.is_downloaded(path)
        if SHARED_MEMORY not in path.parents:
            return any(folder in way for folder in _KERNEL_FOLDERS)
        return not self._shared.isdisjoint(way)

    def enter(self) -> list[int]:
        """Confine this process, and return the descriptor on which its calls arrive."""
        version = call("landlock_create_ruleset", None, 0, _ASK_VERSION)
        rights = _WRITE | _MAKE_AND_REMOVE | _MOVE * (version >= 2) | _TRUNCATE * (version >= 3)
        rules = call("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
        for path in (*_KERNEL_FOLDERS, *self.places.kept):
            granted = rights if path.is_dir() else rights & (_WRITE | _TRUNCATE)
            rule = struct.pack("=Qi", granted, os.open(path, os.O_PATH))
            call("landlock_add_rule", rules, _PATH_BENEATH, rule, 0)
        call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        call("landlock_restrict_self", rules, 0)
        return [supervisor.install()]

    def follow(self, listener: int) -> None:
        self._supervisor = supervisor.Supervisor(listener, self._allow)

    def _allow(self, path: Path) -> bool:
        """Whether the workload may write this path. A new entry of /dev/shm becomes its own."""
        for entry in (path, *path.parents):
            if entry.parent == SHARED_MEMORY and not os.path.lexists(entry):
                self._shared.add(entry)
        return self.lets_write(path)

    def close(self) -> None:
        super().close()
        for path in self._shared:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()
