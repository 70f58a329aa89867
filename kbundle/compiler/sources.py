"""Gathers the files that a source may read, and digests the ones that it did."""

import os
import posixpath
from collections.abc import Iterable
from pathlib import Path

from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.source_files import Dependencies, Snapshot, SourceFile, SourceFiles
from kbundle.model.encoding import digest
from kbundle.model.recipe import Program


class Sources:
    def __init__(self, files: Path | SourceFiles) -> None:
        self._files = SourceFiles(files) if isinstance(files, Path) else files
        self._scans: dict[object, Dependencies] = {}
        self._snapshots: dict[object, Snapshot] = {}
        self._digests: dict[object, str] = {}

    def exists(self, program: Program) -> bool:
        return BACKENDS[program.language].roots(program, self._files) is not None

    def snapshot(self, program: Program) -> Snapshot:
        if (key := _search_key(program)) not in self._snapshots:
            self._snapshots[key] = self._collect(program)
        return self._snapshots[key]

    def digest(self, program: Program, reads: tuple[str, ...]) -> str:
        """Changes when one of `reads` does, or when one of their includes leads somewhere new."""
        if (key := (_search_key(program), reads)) not in self._digests:
            scans = [self._scan(program, path) for path in reads]
            contents = [file.sha256 if file else None for file in map(self._files.read, reads)]
            same_names = []
            if any(scan.computed for scan in scans):
                names = set(map(posixpath.basename, reads))
                guesses = self._guesses(program, reads)
                same_names = sorted(p for p in guesses if posixpath.basename(p) in names)
            implicit = [
                folder
                for folder in BACKENDS[program.language].implicit_folders(program)
                if os.path.isdir(self._files.location(folder))
            ]
            named = [scan.paths for scan in scans]
            self._digests[key] = digest([reads, contents, named, same_names, implicit])
        return self._digests[key]

    def _collect(self, program: Program) -> Snapshot:
        queue = BACKENDS[program.language].roots(program, self._files) or []
        for folder in BACKENDS[program.language].implicit_folders(program):
            queue += self._files.under(folder)
        found: dict[str, SourceFile] = {}
        confined = True
        for path in queue:
            if path in found or (file := self._files.read(path)) is None:
                continue
            found[path] = file
            scan = self._scan(program, path)
            queue += scan.paths
            if scan.absolute:
                confined = False
            if scan.computed:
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

    def _scan(self, program: Program, path: str) -> Dependencies:
        if (key := (_search_key(program), path)) not in self._scans:
            language, file = BACKENDS[program.language], self._files.read(path)
            self._scans[key] = language.scan(program, file, self._files) if file else Dependencies()
        return self._scans[key]

    def _guesses(self, program: Program, includers: Iterable[str]) -> set[str]:
        """What a computed dependency might name: any file near the source or the include path."""
        near = {posixpath.dirname(path) or "." for path in (program.source, *includers)}
        return {path for folder in {*program.include, *near} for path in self._files.under(folder)}


def _search_key(program: Program) -> object:
    return program.source, program.include, program.language
