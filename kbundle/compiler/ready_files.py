"""The files that a `source` of ready code names. It keeps their digests, and not their bytes."""

import glob
import hashlib
import os
import time
from pathlib import Path

from kbundle.model.candidates import Axis, Space, spell
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError, StaleError
from kbundle.model.recipe.program import PLACEHOLDER, filled
from kbundle.system.files import read_bytes

_SETTLED_NS = 2_000_000_000
"""A file that changed more lately could change again and keep its times, which are coarse."""
_hashed: dict[Path, tuple[object, str]] = {}
"""Each file's status and digest, so that the stages of one `ship` hash a folder once."""


class ReadyFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._paths: dict[str, list[str]] = {}
        self._digests: dict[str, str] = {}

    def paths(self, source: str) -> list[str]:
        """A file of that very name, or else the matches of a glob."""
        if source not in self._paths:
            found = [source]
            if not self._is_file(source):
                found = sorted(glob.glob(source, root_dir=self._folder, recursive=True))
            self._paths[source] = list(filter(self._is_file, found))
        return self._paths[source]

    def read(self, path: str) -> bytes:
        """The same bytes each time, or an error."""
        before = _status(location := Path(self._folder, path))
        try:
            data = read_bytes(location)
        except OSError as error:
            raise RecipeError(f"{path}: cannot read: {error.strerror}.") from None
        steady = before if before == _status(location) else None
        known, found = _hashed.get(location, (None, ""))
        if not steady or known != steady:
            _hashed[location] = steady, (found := hashlib.sha256(data).hexdigest())
        if self._digests.setdefault(path, found) != found:
            raise StaleError(f"{location} changed while kbundle was using it.", "Run this again.")
        return data

    def digest(self, template: str, space: Space) -> str:
        """Of every file that a source names, whatever its parameters. Empty if there is none."""
        names = dict.fromkeys(PLACEHOLDER.findall(template))
        used = Space(tuple(Axis.of(name, map(spell, space.choices[name])) for name in names))
        sources = (filled(template, used.values(ordinal)) for ordinal in range(used.size))
        paths = sorted({path for source in sources for path in self.paths(source)})
        for path in paths:
            if path not in self._digests:
                known, found = _hashed.get(location := Path(self._folder, path), (None, ""))
                if known and known == _status(location):
                    self._digests[path] = found
                else:
                    self.read(path)
        return digest([[path, self._digests[path]] for path in paths]) if paths else ""

    def _is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._folder, path))


def _status(location: Path) -> object:
    """Differs after any change to the file. None if that cannot be relied on."""
    try:
        status = location.stat()
    except OSError:
        return None
    if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
