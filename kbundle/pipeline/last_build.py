"""What the cache remembers of a build with machine code, so that gigabytes are copied only once.

The entry is for one file, by its status and its checksum, and for this kbundle's own code. It does
not say whether the build is up to date: its provider does.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import kbundle
from kbundle.bundle.format import HEADER_SIZE
from kbundle.compiler.cache import Cache
from kbundle.compiler.revision import revision
from kbundle.model.encoding import compact, digest
from kbundle.model.records import Record

_WRITERS = [Path(kbundle.__file__).parent / name for name in ("bundle", "pipeline", "providers")]


@dataclass(frozen=True)
class LastBuild(Record):
    ready: int
    cubin_bytes: int
    notes: tuple[str, ...]

    @classmethod
    def of(cls, build: Path) -> "LastBuild | None":
        data = (key := _key(build)) and Cache.default().get(key, key)
        return cls.from_json(json.loads(data)) if data else None

    def save(self, build: Path) -> None:
        if key := _key(build):
            Cache.default().put(key, key, compact(self.to_json()))


def _key(build: Path) -> str:
    try:
        with build.open("rb") as file:
            header, found = file.read(HEADER_SIZE), build.stat()
    except OSError:
        return ""
    status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return digest(["build", revision(*_WRITERS), header.hex(), status])
