"""Lists the pieces of a source's files. The list for a glob is cached by the files' contents."""

import json
from collections.abc import Sequence
from functools import cache

import zstandard

from kbundle.compiler.cache import Cache
from kbundle.compiler.ready.pieces import Piece, UnreadableFileError, read_pieces
from kbundle.compiler.ready_files import ReadyFiles
from kbundle.compiler.revision import revision
from kbundle.model.encoding import compact, digest
from kbundle.model.errors import shortened
from kbundle.model.targets import Target


def scan(files: ReadyFiles, source: str, suffixes: Sequence[str]) -> list[Piece]:
    """Return the pieces of every file that `source` names. Raises UnreadableFileError."""
    if len(paths := files.paths(source)) == 1:
        return _read(files, paths[0], suffixes)
    store, key = Cache.default(), digest(["pieces", revision(), suffixes, files.digest_of(paths)])
    if data := store.get(key, key):
        return _decoded(data)
    pieces = [piece for path in paths for piece in _read(files, path, suffixes)]
    rows = [
        (path, number, own and [own.sm, own.suffix], *rest) for path, number, own, *rest in pieces
    ]
    store.put(key, key, zstandard.compress(compact(rows)))
    return pieces


def _read(files: ReadyFiles, path: str, suffixes: Sequence[str]) -> list[Piece]:
    data = files.read(path)
    try:
        return read_pieces(path, data, suffixes)
    except UnreadableFileError as error:
        raise UnreadableFileError(f"{shortened(path)} {error.cause}", error.fix) from None


def _decoded(data: bytes) -> list[Piece]:
    target = cache(Target)
    return [
        Piece(path, number, own and target(*own), None if names is None else tuple(names), *rest)
        for path, number, own, names, *rest in json.loads(zstandard.decompress(data))
    ]
