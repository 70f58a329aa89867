"""The files that a `source` of ready code names. It keeps their digests, and not their bytes."""

import glob
import hashlib
import os
from pathlib import Path

from kbundle.model.candidates import Axis, Space, spell
from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError, StaleError
from kbundle.model.recipe.program import PLACEHOLDER, filled
from kbundle.system.files import read_bytes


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
        try:
            data = read_bytes(location := Path(self._folder, path))
        except OSError as error:
            raise RecipeError(f"{path}: cannot read: {error.strerror}.") from None
        found = hashlib.sha256(data).hexdigest()
        if self._digests.setdefault(path, found) != found:
            raise StaleError(f"{location} changed while kbundle was using it. Run this again.")
        return data

    def digest(self, template: str, space: Space) -> str:
        """Of every file that a source names, whatever its parameters. Empty if there is none."""
        names = dict.fromkeys(PLACEHOLDER.findall(template))
        used = Space(tuple(Axis.of(name, map(spell, space.choices[name])) for name in names))
        sources = (filled(template, used.values(ordinal)) for ordinal in range(used.size))
        paths = sorted({path for source in sources for path in self.paths(source)})
        for path in paths:
            if path not in self._digests:
                self.read(path)
        return digest([[path, self._digests[path]] for path in paths]) if paths else ""

    def _is_file(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._folder, path))
