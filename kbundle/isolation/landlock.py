"""Makes all but a few places read-only for a workload. This needs no namespace and no privilege."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from kbundle.isolation import supervisor
from kbundle.isolation.level import WRITES_KEY, Level
from kbundle.isolation.linux import call
from kbundle.isolation.places import Places
from kbundle.model.errors import listing

_WRITE, _MAKE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_KERNELS = Path("/dev"), Path("/proc")


class Landlock(Level):
    name = "landlock"

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.places = places
        self._theirs = set(Path("/dev/shm").glob("*"))
        """Programs need to add to shared memory, but what is there already is the user's."""

    def lets_write(self, folder: Path) -> bool:
        way = {folder, *folder.parents}
        is_free = not way.isdisjoint(_KERNELS) and way.isdisjoint(self._theirs)
        return is_free or not way.isdisjoint(self.places.kept)

    def enter(self) -> int:
        """Confine this process, and return the descriptor on which its calls arrive."""
        version = call("landlock_create_ruleset", None, 0, _ASK_VERSION)
        rights = _WRITE | _MAKE_AND_REMOVE | _MOVE * (version >= 2) | _TRUNCATE * (version >= 3)
        rules = call("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
        for path in (*_KERNELS, *self.places.kept):
            granted = rights if path.is_dir() else rights & (_WRITE | _TRUNCATE)
            rule = struct.pack("=Qi", granted, os.open(path, os.O_PATH))
            call("landlock_add_rule", rules, _PATH_BENEATH, rule, 0)
        call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        call("landlock_restrict_self", rules, 0)
        # Both came with Linux 5.19.
        return supervisor.install(uninterrupted=version >= 2)

    def follow(self, descriptor: int) -> None:
        self._supervisor = supervisor.Supervisor(descriptor, self.lets_write)

    def close(self) -> None:
        self._supervisor.stop()
        self._discard(self._supervisor.denied)

    def explain(self, failure: str) -> Iterator[str]:
        if latest := listing(map(str, reversed(self.discarded)), most=3):
            yield (
                f"The dry run was denied writing to {latest}, because what it saves is made up. "
                "This machine allows no mount namespace, in which such writes would be thrown "
                "away. Have the program write under $TMPDIR. If made-up results may really replace "
                f"what is there, add the path to {WRITES_KEY}."
            )
