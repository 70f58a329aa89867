"""Journals what a workload asks of its JITs, and compiles what it launches.

A program may read a kernel's registers or catch its errors, and the dry run must know which
tensors it writes. So whatever is launched is compiled at once, through the build's workers and
cache. The configs that an autotuner would only try are left to the build.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import asdict, replace

from kbundle.compiler.pool import Pool
from kbundle.model.captured import CaptureSettings, shortage
from kbundle.model.code import Module
from kbundle.model.devices import Profile
from kbundle.model.errors import WorkloadError
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.winners import Winner
from kbundle.providers.captured.answers import (
    Code,
    Compilation,
    Narrowed,
    Obstacle,
    TunedCall,
    choice_of,
    new_residency,
    stats_of,
)
from kbundle.providers.captured.jobs import Compiled, compile_for
from kbundle.providers.captured.winners import own_winner, position
from kbundle.recording.journal import entry
from kbundle.recording.session import Participant
from kbundle.recording.uses import Use
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.uses import note_use
from kbundle.system.frames import calling_line
from kbundle.system.locks import Lock


class Recorder:
    workers = 1

    def __init__(self, participant: Participant) -> None:
        self._participant, self._journal = participant, participant.journal
        described = participant.session.providers["captured"]
        self._settings = CaptureSettings.from_json(described)
        self._winners = [Winner.from_json(item) for item in described["winners"]]
        self._modules: list[Module] = []
        self._residency = new_residency(self._modules.__getitem__)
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
        wanted = compilation.wanted
        self._participant.note(Use.of(wanted), compilation.device)
        (result,) = self.compile([wanted], compilation.device)
        if (module := result.outcome.module) is None:
            # This raises what the program expects, unless the fault is in the kernel's description.
            compilation.stock()
            cause = f"it does not compile apart from its program: {result.rejection}"
        elif result.outcome.front_end != compilation.front_end():
            cause = "its code depends on more than its source and globals."
        else:
            with self._lock:
                variant = result.variant(len(self._modules), len(self._modules))
                self._modules.append(module)
            assert variant is not None
            note_use(choice := choice_of(Request.of(wanted, compilation.device), variant, None), 0)
            return Code(variant, module, self._residency, choice)
        place = wanted.definitions.places.get(wanted.kernel) or calling_line()
        self.cannot_capture(wanted.jit, Obstacle(wanted.kernel, *place, cause))
        return None

    def cannot_capture(self, jit: str, obstacle: Obstacle) -> None:
        self._journal.add(entry("uncaptured", **asdict(obstacle)))
        if obstacle.final:
            raise WorkloadError(f"{obstacle.file}:{obstacle.line}: {obstacle.cause}")

    def narrow(self, call: TunedCall) -> Narrowed:
        winner, narrowed = self._decide(call)
        self._journal.add(entry("winner", winner=winner.to_json()))
        return narrowed

    def cover(self, call: TunedCall) -> None:
        for wanted in filter(None, map(call.wanted, range(len(call.configs)))):
            self._participant.note(Use.of(wanted, raced=True), call.device)

    def note_dependence(self, kernel: str, rivals: int) -> None:
        self._participant.ask_for_rounds(kernel, rivals)

    def may_serve(self, prefix: str) -> bool:
        return True

    def compile(self, wanted: Sequence[Specialization], device: Profile) -> list[Compiled]:
        # A forked child must not speak to its parent's workers.
        with self._lock:
            if (pid := os.getpid()) not in self._pools:
                self._pools[pid] = Pool(self.workers)
                weakref.finalize(self, self._pools[pid].close)
        results = compile_for([(item, device) for item in wanted], self._pools[pid])
        for result in results:
            if not result.cached:
                self._compiles += 1
                self._journal.add(entry("compiled", key=result.call.code_key))
        return results

    def _decide(self, call: TunedCall) -> tuple[Winner, Narrowed]:
        """What production is to do with this key, and what stands for that here."""
        everything, winner = range(len(call.configs)), own_winner(self._winners, call)
        place = position(winner.config, call.configs) if winner else None
        if winner and place is not None and self._runs(call, place):
            candidate = wanted.candidate.hash if (wanted := call.wanted(place)) else None
            here = replace(winner, device=call.device, target=call.target, candidate=candidate)
            return here, Narrowed([place])
        untuned = Winner(call.key, call.device, call.target, None, jit=call.jit)
        running = (config for config in everything if self._runs(call, config))
        if self._settings.untuned == "first":
            first = next(running, 0)
            return replace(untuned, config=call.configs[first]), Narrowed([first])
        self.cover(call)
        return untuned, Narrowed([self._participant.pick(running, 0)], everything)

    def _runs(self, call: TunedCall, config: int) -> bool:
        if (wanted := call.wanted(config)) is None:
            return call.runs(config)
        self._participant.note(Use.of(wanted, raced=True), call.device)
        variant = self.compile([wanted], call.device)[0].variant()
        return variant is not None and not shortage(variant, call.device)
