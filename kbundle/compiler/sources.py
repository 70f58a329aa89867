"""Gives jobs the files that their compilers ask for, and digests those files for cache keys.

A language's scan only guesses what to send first. What counts is the paths that the compiler tried:
if the real tree differs from the snapshot at any of them, the job runs again with more of the tree.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kbundle.compiler.jobs import Job, Outcome
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.ready_files import ReadyFiles
from kbundle.compiler.source_files import NOTHING, Found, Snapshot, SourceFiles
from kbundle.model.encoding import digest
from kbundle.model.errors import CompileError, RecipeError
from kbundle.model.recipe import Program


class Sources:
    def __init__(self, files: Path | SourceFiles) -> None:
        self._files = SourceFiles(files) if isinstance(files, Path) else files
        self.ready = ReadyFiles(self._files.home)
        self._sent: dict[object, tuple[frozenset[str], Snapshot]] = {}
        self._digests: dict[object, str] = {}

    def exists(self, program: Program) -> bool:
        return BACKENDS[program.language].roots(program, self._files) is not None

    def snapshot(self, program: Program) -> Snapshot:
        if (key := _search_key(program)) not in self._sent:
            roots = BACKENDS[program.language].roots(program, self._files) or []
            self._send(program, [*roots, *program.include])
        return self._sent[key][1]

    def extend_snapshot(self, job: Job, outcome: Outcome) -> bool:
        """Add the real files that the job missed to later snapshots. Return whether it did."""
        program, wanted = job.unit.program, []
        for path in (*outcome.reads, *outcome.system_reads):
            found = self.look(program.language, path)
            if (seen := outcome.seen_outside.get(path)) is None:
                if found and not job.snapshot.covers(self._files.snapshot([path])):
                    wanted.append(path)
            elif seen != (found.fingerprint if found else NOTHING):
                if not (found and path.startswith("/")):
                    raise CompileError(
                        f"{program.source} reads {path}, which is not the same for the compiler's "
                        "worker as it is here.",
                        "Give both the same packages, and build again.",
                    )
                wanted.append(path)
        if wanted:
            self._send(program, wanted)
        return bool(wanted)

    def look(self, language: str, path: str) -> Found | None:
        location = BACKENDS[language].locate(path) if path.startswith("<") else path
        return self._files.look(location) if location else None

    def digest(self, language: str, paths: tuple[str, ...]) -> str:
        """Digest what is at each path, and which of the paths lead to the same file."""
        if (key := (language, paths)) not in self._digests:
            first: dict[object, str] = {}
            looks = ((path, self.look(language, path)) for path in paths)
            self._digests[key] = digest(
                [
                    [path, found and [found.fingerprint, first.setdefault(found.inode, path)]]
                    for path, found in looks
                ]
            )
        return self._digests[key]

    def _send(self, program: Program, paths: Iterable[str]) -> None:
        """Add these paths to the program's snapshot, with the files that they seem to include."""
        key, scan = _search_key(program), BACKENDS[program.language].scan
        sent, scanned = set(self._sent[key][0] if key in self._sent else ()), set()
        for path in (queue := list(paths)):
            # An unreadable file is an error only if the compiler goes on to read it.
            with suppress(RecipeError):
                if found := self._files.look(path):
                    sent.add(path)
                    place = found.inode, self._files.route(os.path.dirname(path))[0]
                    if found.data is not None and place not in scanned:
                        scanned.add(place)
                        queue += scan(program, path, self._files)
        self._sent[key] = frozenset(sent), self._files.snapshot(sorted(sent))


def _search_key(program: Program) -> object:
    return program.source, program.include, program.language
