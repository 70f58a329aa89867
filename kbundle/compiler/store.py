"""Stores outcomes in the cache, under their content keys.

The paths that a compiler tries are known only after it has run, so a look-up takes two steps. The
source's key gives the lists of paths that earlier compiles tried. What is at those paths now gives
the key of the outcomes.
"""

import json
from collections.abc import Iterator

from kbundle.compiler.cache import Cache
from kbundle.compiler.jobs import Job, Outcome, Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.sources import Sources
from kbundle.model.encoding import compact, digest
from kbundle.model.recipe import Program


class OutcomeStore:
    def __init__(self, cache: Cache, sources: Sources) -> None:
        self._cache, self._sources = cache, sources
        self._decoded: dict[tuple[str, str], Outcome | None] = {}
        self._read_lists: dict[str, list[tuple[str, ...]]] = {}

    def outcomes(self, unit: Unit) -> Iterator[Outcome]:
        """Yield every outcome of this unit that is still valid. Each is decoded only once."""
        for reads in self._known_reads(unit.program):
            group = self._content_key(unit, reads)
            for name in self._cache.names(group):
                if (group, name) not in self._decoded and (data := self._cache.get(group, name)):
                    outcome = Outcome.from_bytes(data)
                    self._decoded[group, name] = outcome if _is_current(unit, outcome) else None
                if known := self._decoded.get((group, name)):
                    yield known

    def outcome(self, unit: Unit, name: str) -> Outcome | None:
        """Return the stored outcome of the job with this name, or None."""
        for reads in self._known_reads(unit.program):
            if data := self._cache.get(self._content_key(unit, reads), name):
                outcome = Outcome.from_bytes(data)
                if _is_current(unit, outcome):
                    return outcome
        return None

    def save(self, job: Job, outcome: Outcome) -> None:
        if not outcome.cacheable:
            return
        program, reads = job.unit.program, (*outcome.reads, *outcome.system_reads)
        self._cache.put(self._content_key(job.unit, reads), job.name, outcome.to_bytes())
        if reads not in (known := self._known_reads(program)):
            known.append(reads)
            self._cache.put(self._source_key(program), digest(reads), compact(reads))

    def _known_reads(self, program: Program) -> list[tuple[str, ...]]:
        if (key := self._source_key(program)) not in self._read_lists:
            self._read_lists[key] = [tuple(json.loads(data)) for data in self._cache.values(key)]
        return self._read_lists[key]

    def _source_key(self, program: Program) -> str:
        source = self._sources.digest(program.language, (program.source,))
        return digest(
            [
                "reads",
                BACKENDS[program.language].revision(),
                program.language,
                program.include,
                source,
            ]
        )

    def _content_key(self, unit: Unit, reads: tuple[str, ...]) -> str:
        backend = BACKENDS[unit.program.language]
        found = self._sources.digest(unit.program.language, reads)
        return digest([backend.revision(), backend.toolchain(unit.program), unit.key, found])


def _is_current(unit: Unit, outcome: Outcome) -> bool:
    version = BACKENDS[unit.program.language].version
    return all(version(tool) == used for tool, used in outcome.toolchain.items())
