"""Journals what a workload asks of its JITs, and compiles what it launches.

A program may read a kernel's registers or catch its errors, and the dry run must know which
tensors it writes. So whatever is launched is compiled at once, through the build's workers and
cache. The configs that an autotuner would only try keep the other cores busy meanwhile.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path

from kbundle.binaries import host_library
from kbundle.compiler.pool import usable_cores
from kbundle.hooks.table import JITS
from kbundle.model.builds import Build
from kbundle.model.captured import CaptureSettings, shortage
from kbundle.model.code import Module
from kbundle.model.devices import Profile
from kbundle.model.errors import WorkloadError
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.model.winners import Decision, Winner
from kbundle.providers.captured.answers import (
    CaptureProblem,
    Code,
    Compilation,
    Mode,
    Narrowed,
    PossibleWinners,
    Question,
    TunedCall,
    choice_of,
    has_kernels,
    new_residency,
    stats_of,
)
from kbundle.providers.captured.jobs import Compiled
from kbundle.providers.captured.lookahead import NOW, PERHAPS, SOON, Compiler
from kbundle.providers.captured.size_risks import SeenGraph
from kbundle.providers.captured.winners import decision_among, own_winner, position
from kbundle.recording.journal import entry
from kbundle.recording.session import Participant
from kbundle.recording.uses import Use
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.uses import note_use
from kbundle.system.frames import calling_line, shorten
from kbundle.system.locks import Lock
from kbundle.toolkit import loading

_NO_HOST_CODE = (
    "it is a prebuilt shared library, so production needs the package that has it. "
    "To ship it, add `host_code = true` to [capture]."
)


class Recorder:
    decided = ""
    """It stays empty: a replay has caches of its own, so nothing needs the digest."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._journal = participant, participant.journal
        described = participant.session.providers["captured"]
        self._settings = CaptureSettings.from_json(described)
        self._winners = [Winner.from_json(item) for item in described["winners"]]
        self._modules: list[Module] = []
        self._residency = new_residency(self._modules.__getitem__)
        self._compilers: dict[int, Compiler] = {}
        self._lock = Lock()
        self._compiles = 0
        self.mode = Mode.RECORD if self._settings.host_code else Mode.OFF

    def stats(self) -> Stats:
        return stats_of(self._residency, self._compiles, 0)

    def skips(self, kernel: str) -> bool:
        if skipped := self._settings.skips(kernel):
            self._journal.add(entry("skipped", kernel=kernel))
        return skipped

    def can_wait(self, compilation: Compilation) -> bool:
        """Compile the kernel all the same, so that an error comes where the program expects it."""
        (result,) = self.compile([wanted := compilation.wanted], compilation.device)
        if compiles := result.outcome.module is not None:
            self._journal.add(entry("waited", digest=wanted.definitions.digest))
        return compiles

    def get(self, build: Build) -> Sequence[Build]:
        return ()

    def put(self, build: Build) -> None:
        if self.mode is Mode.RECORD:
            self._journal.add_build(replace(build, device=current_device().profile))
        else:
            self._journal.add(entry("unkept", name=build.name))

    def shipped(self, build: Build) -> Build | None:
        return None

    def took(self, build: Build, what: str) -> None:
        if build.needs_consent and self.mode is Mode.OFF:
            problem = CaptureProblem(build.name, *calling_line(), _NO_HOST_CODE, tolerated=True)
            self.cannot_capture(build.tool, problem)
        elif build.artifacts:
            self._journal.add_build(_with_needs(build))
            if has_kernels(build):
                self._journal.add(entry("prebuilt", device=current_device().profile.to_json()))

    def code(self, compilation: Compilation) -> Code | None:
        wanted = compilation.wanted
        self._participant.note(Use.of(wanted), compilation.device)
        (result,) = self.compile([wanted], compilation.device)
        if (module := result.outcome.module) is None:
            # This raises what the program expects, unless the fault is in the kernel's description.
            compilation.stock()
            cause = f"it does not compile apart from its program: {result.rejection}"
        elif result.outcome.front_end != compilation.front_end() or _has_objection(
            compilation, result
        ):
            cause = (
                "its code depends on more than its source and globals, such as a patch of its JIT."
            )
        else:
            with self._lock:
                variant = result.variant(len(self._modules), len(self._modules))
                self._modules.append(module)
            assert variant is not None
            note_use(choice := choice_of(Request.of(wanted, compilation.device), variant, None), 0)
            self._journal.add(entry("module", sha256=sha256(bytes(module.image)).hexdigest()))
            launcher = next((bytes(item.data) for item in result.outcome.artifacts), None)
            return Code(variant, module, self._residency, choice, launcher)
        place = wanted.definitions.places.get(wanted.kernel) or calling_line()
        self.cannot_capture(wanted.jit, CaptureProblem(wanted.kernel, *place, cause))
        return None

    def cannot_capture(self, jit: str, problem: CaptureProblem) -> None:
        self._journal.add(entry("left" if problem.tolerated else "uncaptured", **asdict(problem)))
        if problem.final:
            raise WorkloadError(
                f"{problem.file}:{problem.line}: {problem.cause}",
                f"To leave these kernels to their JIT instead, add {problem.kernel!r} to `skip`.",
            )

    def narrow(self, call: TunedCall) -> Narrowed:
        winner, narrowed = self._decide(call)
        self._journal.add(entry("winner", winner=winner.to_json()))
        return narrowed

    def _cover(self, call: TunedCall) -> None:
        for wanted in filter(None, map(call.wanted, range(len(call.configs)))):
            self._participant.note(Use.of(wanted, raced=True), call.device)
            self._compiler().submit(wanted, call.device, PERHAPS)

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        return False

    def likely_device(self, sm: int) -> Profile | None:
        """Return the current card if it has this capability, since a trace must name the card."""
        return device if (device := current_device().profile).sm == sm else None

    def expect(self, call: TunedCall) -> None:
        is_alone = len(call.configs) == 1
        if (is_alone or not self._winners) and (wanted := call.wanted(0)):
            self._compiler().submit(wanted, call.device, SOON)

    def decide(self, question: Question, timed: Decision | None = None) -> Decision | None:
        device, default = question.device, Decision(question.default)
        target, found = Target.native(device.sm), decision_among(self._winners, question)
        untuned = Winner(question.key, device, target, default.config, jit=question.jit, timings={})
        winner = replace(found, device=device, target=target) if found else untuned
        if question.option and not found:
            self._journal.add(entry("untuned", option=question.option, choice=question.key.kernel))
        self._journal.add(entry("winner", winner=winner.to_json()))
        return Decision(winner.config or {}, winner.timings or {})

    def shipped_hints(self, build: Build) -> Sequence[Build]:
        return ()

    def keep_hints(self, build: Build) -> None:
        if self._captures_graphs:
            self._journal.add_build(build)

    def made_for_other_sizes(self, kernel: str, sizes: Mapping[str, tuple[int, int]]) -> None:
        """A replay compiles every graph for its real sizes."""

    def saw_graph(self, describe: Callable[[], SeenGraph | None]) -> None:
        if self._captures_graphs and (graph := describe()):
            file = shorten(graph.file, Path(self._participant.session.root))
            self._journal.add(entry("graph", graph=replace(graph, file=file).to_json()))

    @property
    def _captures_graphs(self) -> bool:
        return not self._settings.skips(f"{JITS['inductor'].prefix}*")

    def compile(self, wanted: Sequence[Specialization], device: Profile) -> list[Compiled]:
        futures = [self._compiler().submit(item, device, NOW) for item in wanted]
        return [future.result() for future in futures]

    def _compiler(self) -> Compiler:
        # A forked child must not speak to its parent's workers.
        with self._lock:
            if (pid := os.getpid()) not in self._compilers:
                share = max(usable_cores() // self._participant.session.gpus, 1)
                self._compilers[pid] = Compiler(share, self._count)
            return self._compilers[pid]

    def _count(self, result: Compiled) -> None:
        self._compiles += 1
        self._journal.add(entry("compiled", key=result.call.code_key))

    def _decide(self, call: TunedCall) -> tuple[Winner, Narrowed]:
        """Return what production is to do with this key, and the config to launch here."""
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
        self._cover(call)
        possible_winners = PossibleWinners(
            everything, self._cover, self._participant.ask_for_rounds
        )
        return untuned, Narrowed([self._participant.pick(running, 0)], possible_winners)

    def _runs(self, call: TunedCall, config: int) -> bool:
        if (wanted := call.wanted(config)) is None:
            return call.runs(config)
        self._participant.note(Use.of(wanted, raced=True), call.device)
        variant = self.compile([wanted], call.device)[0].variant()
        return variant is not None and not shortage(variant, call.device)


def _with_needs(build: Build) -> Build:
    """Add what a build's shared libraries need of a machine, and how many kernels they hold."""
    images = [bytes(item.data) for item in build.artifacts if item.kind == "library"]
    environment = {label: need for image in images for label, need in loading.needs(image).items()}
    kernels = set[str]().union(*map(host_library.kernels, images))
    return replace(build, environment=environment, kernels=len(kernels))


def _has_objection(compilation: Compilation, result: Compiled) -> bool:
    return (variant := result.variant()) is None or bool(compilation.objection(variant))
