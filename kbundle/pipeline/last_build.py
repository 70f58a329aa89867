"""Remembers the last build that had ready machine code, so that gigabytes are copied only once.

The cache entry is keyed by the build file's status and checksum, and by kbundle's own code. It does
not say whether the build is up to date: the provider decides that.
"""

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import kbundle
from kbundle.bundle.format import HEADER_SIZE
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.compiler.cache import Cache
from kbundle.compiler.revision import revision
from kbundle.model.encoding import compact, digest
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.records import Record
from kbundle.model.targets import Target
from kbundle.providers.provider import Rejection

_WRITERS = [Path(kbundle.__file__).parent / name for name in ("bundle", "pipeline", "providers")]


@dataclass(frozen=True)
class LastBuild(Record):
    """What the last build reported. All but `others` describes the provider of the ready code."""

    ready: int
    cubin_bytes: int
    notes: frozenset[str]
    failed: tuple[Rejection, ...]
    others: frozenset[str]
    """The `contents_digest` of each other provider's part. `ship` adds some after its replay."""

    @classmethod
    def of(cls, recipe: ParsedRecipe, targets: Sequence[Target]) -> "LastBuild | None":
        data = (key := _key(recipe, targets)) and Cache.default().get(key, key)
        return cls.from_json(json.loads(data)) if data else None

    def save(self, recipe: ParsedRecipe, targets: Sequence[Target]) -> None:
        if key := _key(recipe, targets):
            Cache.default().put(key, key, compact(self.to_json()))


def contents_digest(contents: Contents) -> str:
    write_bundle(file := io.BytesIO(), contents)
    return hashlib.sha256(file.getvalue()).hexdigest()


def _key(recipe: ParsedRecipe, targets: Sequence[Target]) -> str:
    try:
        with recipe.build_path.open("rb") as file:
            header, found = file.read(HEADER_SIZE), recipe.build_path.stat()
    except OSError:
        return ""
    status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    request = recipe.name, recipe.capture is not None, list(map(str, targets))
    return digest(["build", revision(*_WRITERS), header.hex(), status, request])
