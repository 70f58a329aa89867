"""Finds the files that a source may read, and digests the ones that it did.

Each file is read once, so the bytes that are compiled are the very bytes that were digested, even
if someone saves a file in mid-build.
"""

import ast
import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kbundle.model.encoding import digest
from kbundle.model.errors import RecipeError
from kbundle.model.recipe import Program

_GAP = rb"(?:[ \t]|/\*.*?\*/)*"
_NAMED = re.compile(
    rb"(?:#%binclude|__has_include)(_next)?%b\(?%b([<\"])([^>\"\n]+)" % (_GAP, _GAP, _GAP)
)
_COMPUTED = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_NOT_HEADERS = (".py", ".pyc", ".toml", ".json", ".jsonl", ".kbundle", ".cubin", ".md", ".log")
_MAX_GUESSED_SIZE = 4 << 20
_VENDORED = ("cub", "cuda", "nv", "thrust")


@dataclass(frozen=True)
class Snapshot:
    """Every file that compiling one source could open, by path from the recipe's folder."""

    files: Mapping[str, bytes]
    aliases: Mapping[str, str]
    """Paths that lead to the same file as another, which `#pragma once` must see as one."""
    digest: str
    confined: bool
    """False if a file is included by absolute path, and so is read where it lies."""


@dataclass(frozen=True)
class _File:
    location: str
    data: bytes
    sha256: str


@dataclass(frozen=True)
class _Links:
    named: tuple[str, ...]
    computed: bool = False
    absolute: bool = False


class Sources:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._files: dict[str, _File | None] = {}
        self._links: dict[object, _Links] = {}
        self._trees: dict[str, list[str]] = {}
        self._snapshots: dict[object, Snapshot] = {}
        self._digests: dict[object, str] = {}

    def exists(self, path: str) -> bool:
        return self._file(path) is not None

    def snapshot(self, program: Program) -> Snapshot:
        if (key := _search_key(program)) not in self._snapshots:
            self._snapshots[key] = self._collect(program)
        return self._snapshots[key]

    def digest(self, program: Program, reads: tuple[str, ...]) -> str:
        """Changes when one of `reads` does, or when one of their includes leads somewhere new."""
        if (key := (_search_key(program), reads)) not in self._digests:
            links = [self._links_of(program, path) for path in reads]
            contents = [(file := self._file(path)) and file.sha256 for path in reads]
            namesakes = []
            if any(link.computed for link in links):
                names = set(map(posixpath.basename, reads))
                guesses = self._guesses(program, reads)
                namesakes = sorted(p for p in guesses if posixpath.basename(p) in names)
            vendored = [path for path in self._vendored(program) if os.path.isdir(self._at(path))]
            named = [link.named for link in links]
            self._digests[key] = digest([reads, contents, named, namesakes, vendored])
        return self._digests[key]

    def _collect(self, program: Program) -> Snapshot:
        queue = [program.source]
        # The toolkit's own headers reach into a copy of CCCL on the include path.
        queue += [path for tree in self._vendored(program) for path in self._tree(tree)]
        found: dict[str, _File] = {}
        confined = True
        for path in queue:
            if path in found or (file := self._file(path)) is None:
                continue
            found[path] = file
            links = self._links_of(program, path)
            confined &= not links.absolute
            queue += links.named
            if links.computed:
                queue += self._guesses(program, [path]) - found.keys()
        first: dict[str, str] = {}
        paths = sorted(found)
        same = {
            path: first.setdefault(os.path.realpath(found[path].location), path) for path in paths
        }
        return Snapshot(
            files={path: found[path].data for path in paths},
            aliases={path: other for path, other in same.items() if other != path},
            digest=digest([program.include, [(path, found[path].sha256) for path in paths]]),
            confined=confined,
        )

    def _links_of(self, program: Program, path: str) -> _Links:
        if (key := (_search_key(program), path)) not in self._links:
            file = self._file(path)
            scan = self._includes if program.language == "cuda" else self._imports
            self._links[key] = scan(program, path, file) if file else _Links(())
        return self._links[key]

    def _includes(self, program: Program, path: str, file: _File) -> _Links:
        """Ignores `#if`, and so finds more than the compiler reads, but never less."""
        text = re.sub(rb"\\\r?\n", b"", file.data)
        named, absolute = [], False
        for is_next, bracket, spelling in _NAMED.findall(text):
            name = os.fsdecode(spelling)
            folders = [(folder, self._at(folder)) for folder in program.include]
            if bracket == b'"' or name.startswith("/"):
                folders.insert(0, (posixpath.dirname(path), os.path.dirname(file.location)))
            matches = [found for pair in folders if (found := self._find(*pair, name))]
            named += matches if is_next else matches[:1]
            absolute |= bool(matches) and name.startswith("/")
        return _Links(tuple(named), bool(_COMPUTED.search(text)), absolute)

    def _imports(self, program: Program, path: str, file: _File) -> _Links:
        try:
            nodes = list(ast.walk(ast.parse(file.data)))
        except (SyntaxError, ValueError):
            nodes = []
        here = posixpath.dirname(path) or "."
        roots = import_roots(program)
        modules: list[tuple[Iterable[str], str]] = []
        for node in nodes:
            if isinstance(node, ast.Import):
                modules += [(roots, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                bases = [posixpath.join(here, *[".."] * (node.level - 1))] if node.level else roots
                modules += [(bases, f"{node.module or ''}.{alias.name}") for alias in node.names]
        candidates = [f"{here}/__init__.py"]
        if self.exists(posixpath.normpath(candidates[0])):
            candidates.append(f"{here}/../__init__.py")
        for folders, module in modules:
            parts = [part for part in module.split(".") if part]
            stems = ("/".join([f, *parts[:n]]) for f in folders for n in range(len(parts) + 1))
            candidates += [stem + end for stem in stems for end in (".py", "/__init__.py")]
        return _Links(tuple(sorted(filter(self.exists, set(map(posixpath.normpath, candidates))))))

    def _guesses(self, program: Program, includers: Iterable[str]) -> set[str]:
        """What an `#include MACRO` might name."""
        near = {posixpath.dirname(path) or "." for path in (program.source, *includers)}
        return {path for folder in {*program.include, *near} for path in self._tree(folder)}

    def _vendored(self, program: Program) -> list[str]:
        folders = program.include if program.language == "cuda" else ()
        return [posixpath.join(folder, name) for folder in folders for name in _VENDORED]

    def _tree(self, folder: str) -> list[str]:
        if folder not in self._trees:
            self._trees[folder] = list(self._walk(folder))
        return self._trees[folder]

    def _walk(self, folder: str) -> Iterator[str]:
        for parent, children, names in os.walk(top := self._at(folder)):
            skipped = "pyvenv.cfg" in names or "CACHEDIR.TAG" in names
            children[:] = (
                [] if skipped else [c for c in children if c[0] != "." and c != "kbundle-out"]
            )
            for name in () if skipped else names:
                location = os.path.join(parent, name)
                wanted = not name.endswith(_NOT_HEADERS) and os.path.isfile(location)
                if wanted and os.path.getsize(location) <= _MAX_GUESSED_SIZE:
                    yield posixpath.normpath(posixpath.join(folder, os.path.relpath(location, top)))

    def _find(self, folder: str, location: str, name: str) -> str | None:
        # `..` after a symbolic link leads elsewhere than the text says, so keep both.
        path = posixpath.normpath(posixpath.join(folder, name))
        return path if self._file(path, os.path.join(location, name)) else None

    def _file(self, path: str, location: str | None = None) -> _File | None:
        if path not in self._files:
            location = location or self._at(path)
            try:
                data = Path(location).read_bytes() if os.path.isfile(location) else None
            except OSError as error:
                raise RecipeError(f"{location}: cannot read: {error.strerror}.") from None
            digested = hashlib.sha256(data or b"").hexdigest()
            self._files[path] = None if data is None else _File(location, data, digested)
        return self._files[path]

    def _at(self, path: str) -> str:
        return os.path.join(self._folder, path)


def import_roots(program: Program) -> list[str]:
    """Where a Python source's imports are looked for."""
    return list(dict.fromkeys([posixpath.dirname(program.source) or ".", *program.include, "."]))


def _search_key(program: Program) -> object:
    return program.source, program.include, program.language
