"""Journals what a workload asks of Triton, and compiles what it launches.

A program may read a kernel's registers or catch its errors, and the dry run must know which
tensors it writes. So whatever is launched is compiled at once, through the build's workers and
cache. The configs that an autotuner would only try are left to the build.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from kbundle.capture.decisions import nearest_first, position
from kbundle.capture.provider import Code, Compilation, Obstacle, Race, new_residency, stats_of
from kbundle.compiler.captured import CapturedJob, compile_captured
from kbundle.compiler.jobs import Outcome
from kbundle.compiler.pool import Pool
from kbundle.model.captured import CaptureSettings, Decision, code_key, shortage, triton_target
from kbundle.model.code import Module, Variant
from kbundle.model.errors import WorkloadError
from kbundle.model.requests import CapturedRequest
from kbundle.recording.captured import CapturedLaunch
from kbundle.recording.journal import entry
from kbundle.recording.session import Participant
from kbundle.runtime.launch.library import Stats
from kbundle.system.frames import calling_line
from kbundle.system.locks import Lock


class Recorder:
    _WORKERS = 1

    def __init__(self, participant: Participant) -> None:
        self._journal, capture = participant.journal, participant.session.capture
        assert capture is not None
        self._settings = CaptureSettings.from_json(capture)
        self._winners = [Decision.from_json(item) for item in capture["winners"]]
        self._modules: list[Module] = []
        self._residency = new_residency(self._modules.__getitem__)
        self._sources: set[str] = set()
        self._pools: dict[int, Pool] = {}
        self._lock = Lock()
        self._compiles = 0

    def stats(self) -> Stats:
        return stats_of(self._residency, self._compiles, 0)

    def skips(self, kernel: str) -> bool:
        if skipped := self._settings.skips(kernel):
            self._journal.add(entry("skipped", kernel=kernel))
        return skipped

    def code(self, compilation: Compilation) -> Code | None:
        request = compilation.request
        line = self._note(request, raced=False)
        (outcome,) = self._compile([request])
        if outcome.module is None:
            # This raises what the program expects, unless the fault is in the kernel's description.
            compilation.stock()
            (message,) = outcome.rejected.values()
            self._misdescribed(request, f"it does not compile apart from its program: {message}")
            return None
        if outcome.front_end != compilation.front_end():
            self._misdescribed(request, "its code depends on more than its source and globals.")
            return None
        with self._lock:
            number = len(self._modules)
            self._modules.append(outcome.module)
        (function,), wanted = outcome.functions.values(), request.specialization
        variant = Variant(
            wanted.candidate, number, triton_target(request.device.sm), function, number
        )
        count = partial(self._journal.add, line)
        return Code(variant, wanted, outcome.metadata, outcome.module, self._residency, count)

    def cannot_capture(self, obstacle: Obstacle) -> None:
        self._journal.add(entry("uncaptured", **asdict(obstacle)))
        if obstacle.final:
            raise WorkloadError(f"{obstacle.file}:{obstacle.line}: {obstacle.cause}")

    def narrow(self, race: Race) -> Sequence[int]:
        decision, chosen = self._decide(race)
        self._journal.add(
            entry("decision", device=race.device.to_json(), decision=decision.to_json())
        )
        return [chosen]

    def _decide(self, race: Race) -> tuple[Decision, int]:
        """What production is to do with this key, and the config that stands for that here."""
        target, everything = triton_target(race.device.sm), range(len(race.configs))
        winner = next(nearest_first(self._winners, race.key, race.device, target), None)
        if winner and winner.key == race.key:
            place = position(winner.config, race.configs)
            if place is not None and self._runs(race, place):
                request = race.request(place)
                candidate = request.specialization.candidate.hash if request else None
                return replace(winner, device=race.device, candidate=candidate), place
        first = next((config for config in everything if self._runs(race, config)), 0)
        if self._settings.untuned == "first":
            return Decision(race.key, race.device, race.configs[first]), first
        for request in filter(None, map(race.request, everything)):
            self._note(request, raced=True)
        return Decision(race.key, race.device, None), first

    def _runs(self, race: Race, config: int) -> bool:
        if (request := race.request(config)) is None:
            return race.runs(config)
        self._note(request, raced=True)
        (outcome,) = self._compile([request])
        functions = outcome.functions.values()
        return any(not shortage(function, outcome.metadata, race.device) for function in functions)

    def _note(self, request: CapturedRequest, *, raced: bool) -> bytes:
        """Journal that a candidate is needed, and return the line that counts its launches."""
        if request.source.digest not in self._sources:
            self._journal.add(entry("source", source=request.source.to_json()))
            self._sources.add(request.source.digest)
        launch = CapturedLaunch(request.specialization, request.source.digest, raced)
        line = entry("captured", device=request.device.to_json(), launch=launch.to_json())
        self._journal.add(line, 0)
        return line

    def _compile(self, requests: Sequence[CapturedRequest]) -> list[Outcome]:
        jobs = [
            CapturedJob(r.source, r.specialization, triton_target(r.device.sm)) for r in requests
        ]
        results = compile_captured(jobs, self._pool())
        for job, result in zip(jobs, results, strict=True):
            if not result.cached:
                self._compiles += 1
                key = code_key(job.specialization, job.source.digest, job.target)
                self._journal.add(entry("compiled", key=key))
        return [result.outcome for result in results]

    def _pool(self) -> Pool:
        # A forked child must not speak to its parent's workers.
        with self._lock:
            if (pid := os.getpid()) not in self._pools:
                self._pools[pid] = pool = Pool(self._WORKERS)
                weakref.finalize(self, pool.close)
            return self._pools[pid]

    def _misdescribed(self, request: CapturedRequest, cause: str) -> None:
        place = request.source.places.get(request.kernel) or calling_line()
        self.cannot_capture(Obstacle(request.kernel, *place, cause))
