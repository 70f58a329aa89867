"""Lists and reads the files that a `source` of ready code names. It keeps digests, not bytes.

A digest is reused only while `stat` gives the same result as when the file was read.
"""

import fnmatch
import glob
import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kbundle.compiler.cache import Cache
from kbundle.compiler.revision import revision
from kbundle.model.candidates import Axis, Space, spell
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError, StaleError, shortened
from kbundle.model.recipe.program import PLACEHOLDER, filled
from kbundle.system.files import read_bytes, read_fix

_SETTLED_NS = 2_000_000_000
"""File times are coarse, so a file newer than this could change again and keep its times."""
_Status = tuple[int, int, int, int, int]
_hashed: dict[str, tuple[_Status | None, str]] = {}
"""Each file's status and digest, so that the stages of one `ship` hash a folder once."""


class _FileSet(NamedTuple):
    """The statuses and digests of one source's files, as they were read."""

    statuses: list[_Status | None]
    digests: dict[str, str]
    digest: str


_hashed_sets: dict[tuple[str, ...], _FileSet] = {}
"""The sets that this process has hashed, by their folder and paths."""


class ReadyFiles:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")
        self._paths: dict[str, list[str]] = {}
        self._statuses: dict[str, _Status | None] = {}
        """Each file's status when it was listed."""
        self._digests: dict[str, str] = {}
        self._sets: dict[tuple[str, ...], str] = {}

    def paths(self, source: str) -> list[str]:
        """Return the file named exactly `source`, or else the files that it matches as a glob."""
        if source not in self._paths:
            found = [source]
            if not self._is_file(source):
                found = sorted(set(self._glob(source)))
            self._paths[source] = list(filter(self._is_file, found))
        return self._paths[source]

    def read(self, path: str) -> bytes:
        """Read a file. Raises StaleError if its bytes differ from those that were seen earlier."""
        before = _status(location := self._locate(path))
        try:
            data = read_bytes(Path(location))
        except OSError as error:
            cause = f"{shortened(path)}: cannot read: {error.strerror}."
            raise RecipeError(cause, read_fix(error)) from None
        steady = before if before == _status(location) else None
        known, found = _hashed.get(location, (None, ""))
        if not steady or known != steady:
            _hashed[location] = steady, (found := hashlib.sha256(data).hexdigest())
        self._check_unchanged(path, found)
        return data

    def digest(self, template: str, space: Space) -> str:
        """Digest every file that a source names for any parameters. Return "" for no file."""
        names = dict.fromkeys(PLACEHOLDER.findall(template))
        used = Space(tuple(Axis.of(name, map(spell, space.choices[name])) for name in names))
        sources = (filled(template, used.values(ordinal)) for ordinal in range(used.size))
        paths = sorted(dict.fromkeys(path for source in sources for path in self.paths(source)))
        return self.digest_of(paths) if paths else ""

    def digest_of(self, paths: Sequence[str]) -> str:
        """Digest the names and the contents of these files, which must come from `self.paths`."""
        if (key := (self._folder, *paths)) not in self._sets:
            statuses = [self._statuses[path] for path in paths]
            if not (known := _hashed_sets.get(key)) or known.statuses != statuses:
                known = self._hash(paths, statuses)
            if all(known.statuses):
                _hashed_sets[key] = known
            for path in self._digests.keys() & known.digests.keys():
                self._check_unchanged(path, known.digests[path])
            self._digests |= known.digests
            self._sets[key] = known.digest
        return self._sets[key]

    def _hash(self, paths: Sequence[str], statuses: list[_Status | None]) -> _FileSet:
        """Hash the files, or take their digests from the cache if no status has changed."""
        cache, key = Cache.default(), digest(["digests", revision(), self._folder, paths, statuses])
        if stored := cache.get(key, key):
            whole, *each = stored.decode().split()
            return _FileSet(statuses, dict(zip(paths, each, strict=True)), whole)
        digests, steady = {}, []
        for path, listed in zip(paths, statuses, strict=True):
            if not listed or _hashed.get(self._locate(path), (None, ""))[0] != listed:
                self.read(path)
            status, digests[path] = _hashed[self._locate(path)]
            steady.append(status)
        whole = digest(list(digests.items()))
        if len(paths) > 1 and steady == statuses and all(map(_is_durable, statuses)):
            cache.put(key, key, " ".join([whole, *digests.values()]).encode())
        return _FileSet(steady, digests, whole)

    def _check_unchanged(self, path: str, found: str) -> None:
        if self._digests.setdefault(path, found) != found:
            cause = f"{shortened(self._locate(path))} changed while kbundle was using it."
            raise StaleError(cause, "Run this again.")

    def _glob(self, source: str) -> Iterator[str]:
        """Match as `glob.glob` does, but faster: that spends more on each file than `stat` does."""
        parent, pattern = os.path.split(source)
        if not parent or pattern == "**":
            yield from glob.glob(source, root_dir=self._folder, recursive=True)
            return
        folders = glob.glob(os.path.join(parent, ""), root_dir=self._folder, recursive=True)
        # A leading `**` also stands for no folder at all, which `glob` does not list.
        for folder in folders + [""] * ({*parent.split("/")} == {"**"}):
            with suppress(OSError):
                names = fnmatch.filter(os.listdir(self._locate(folder)), pattern)
                yield from [folder + n for n in names if n[0] != "." or pattern[0] == "."]

    def _is_file(self, path: str) -> bool:
        try:
            found = os.stat(self._locate(path))
        except (OSError, ValueError):
            return False
        self._statuses[path] = _settled(found)
        return stat.S_ISREG(found.st_mode)

    def _locate(self, path: str) -> str:
        return path if path.startswith("/") else self._folder + path


def _status(location: str) -> _Status | None:
    try:
        return _settled(os.stat(location))
    except OSError:
        return None


def _settled(status: os.stat_result) -> _Status | None:
    """Return a status that differs after any change to the file, or None if the file is too new."""
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_durable(status: _Status | None) -> bool:
    """Whether a later run may rely on this status to detect a change.

    Container images and remote stores make up change times in whole seconds, so different contents
    can have the same time.
    """
    return status is not None and status[-1] % 1_000_000_000 != 0
