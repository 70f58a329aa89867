"""Under `kbundle check`, the server tells the checker what production would meet, and goes on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kbundle.model.builds import Build
from kbundle.model.candidates import describe
from kbundle.model.devices import Profile
from kbundle.model.errors import Error
from kbundle.model.requests import Request
from kbundle.model.winners import Decision, Winner
from kbundle.providers.captured.answers import (
    Mode,
    Narrowed,
    PossibleWinners,
    Question,
    TunedCall,
    has_kernels,
)
from kbundle.providers.captured.options import ServeOptions
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.serving import Server
from kbundle.providers.captured.winners import decision_among, own_winner, position
from kbundle.recording.journal import entry
from kbundle.recording.session import Checker
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.dispatch.choice import Choice


class CheckedServer(Server):
    def __init__(self, checker: Checker) -> None:
        self._checker, session = checker, checker.session
        self._winners = [*map(Winner.from_json, session.providers["captured"]["winners"])]
        options = ServeOptions(session.bundle, "compile", None, host_code=session.host_code)
        self._bundle = ServedBundle(options, checker.bundle)
        self._bundle.log, self._bundle.is_trusted = None, True
        super().__init__([self._bundle])

    def skips(self, kernel: str) -> bool:
        if skipped := super().skips(kernel):
            self._checker.journal.add(entry("skipped", kernel=kernel))
        return skipped

    @property
    def mode(self) -> Mode:
        """Without consent to run the bundle's host code, a check makes it again and compares."""
        return Mode.RECORD if (mode := self._bundle.mode) is Mode.WITHHELD else mode

    def get(self, build: Build) -> Sequence[Build]:
        if found := super().get(build):
            self._checker.journal.add(entry("loaded"))
        return found

    def put(self, build: Build) -> None:
        if self.mode is Mode.OFF:
            return
        assert self._bundle.host is not None
        made = replace(build, device=(device := current_device().profile))
        shipped = [other for other in self._bundle.host.alike(made) if other.artifacts]
        serving = [other for other in shipped if other.guards == made.guards]
        if self.mode is Mode.LOAD or not (shipped if made.cause else serving):
            why = f"{made.name} would be traced, since {self._bundle.why_traced(made)}."
            self._checker.traced(Request(made.name, device), why)
        elif made.cause or any(o.variant == made.variant and o.code != made.code for o in serving):
            how = made.cause or "tracing gives other code from the same inputs"
            stale = f"The bundle's host code for {made.name} cannot be trusted: {how}."
            self._checker.changed(Request(made.name, device), stale)

    def shipped(self, build: Build) -> Build | None:
        if found := super().shipped(build):
            self._count(found)
        return found

    def took(self, build: Build, what: str) -> None:
        """Compare this machine's library with the bundle's, where the bundle's is not run."""
        if not ((listed := self._bundle.listed(build)) and listed.needs_consent and build.code):
            super().took(build, what)
        elif listed.code != build.code:
            how = f"The bundle's {build.name} differs from the one that is installed."
            self._checker.changed(Request(build.name, current_device().profile), how)
        else:
            self._count(listed)

    def _count(self, build: Build) -> None:
        if has_kernels(build):
            self._checker.journal.add(entry("prebuilt"))

    def narrow(self, call: TunedCall) -> Narrowed:
        """Pick a config without timing. Any that production would race may be its winner."""
        to_benchmark, kernel = self._to_benchmark(call), call.key.kernel
        if difference := self._difference(call, to_benchmark):
            how = f"The bundle's choice of config for {kernel} is not today's: {difference}."
            self._checker.changed(Request(kernel, call.device), how)
        chosen = self._checker.pick(filter(call.runs, to_benchmark), to_benchmark[0])
        possible_winners = PossibleWinners(to_benchmark, self._cover, self._checker.ask_for_rounds)
        return Narrowed([chosen], possible_winners if len(to_benchmark) > 1 else None)

    def _cover(self, call: TunedCall) -> None:
        for wanted in filter(None, map(call.wanted, range(len(call.configs)))):
            if not (
                any(self._finds(wanted, call.device)) or self._known_unusable(wanted, call.device)
            ):
                self._miss(wanted, call.device)

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        """Never give up on a kernel early, so that a miss is placed at the line of its launch."""
        return False

    def decide(self, question: Question, timed: Decision | None = None) -> Decision | None:
        kernel, tuned = question.key.kernel, decision_among(self._winners, question)
        shipped = super().decide(question) or Decision(question.default)
        if tuned and Decision(tuned.config or {}, tuned.timings or {}) != shipped:
            how = f"The bundle's decision for {kernel} is not the one in tuning.json."
            self._checker.changed(Request(kernel, question.device), how)
        return shipped

    def _as_inexact(self, choice: Choice, sizes: Mapping[str, tuple[int, int]]) -> Choice:
        """Add the sizes to both sides as parameters, since the report names those that differ."""
        request, candidate = choice.request, choice.variant.candidate
        asked = {**request.pinned, **{name: real for name, (real, _) in sizes.items()}}
        got = {**candidate.params, **{name: shipped for name, (_, shipped) in sizes.items()}}
        variant = replace(choice.variant, candidate=replace(candidate, params=got))
        return replace(choice, request=replace(request, pinned=asked), variant=variant, exact=False)

    def _difference(self, call: TunedCall, to_benchmark: Sequence[int]) -> str | None:
        shipped = next(self._bundle.winners(call), None)
        if shipped is None or shipped.key != call.key or not self._has(call, to_benchmark[0]):
            return None
        winner = own_winner(self._winners, call)
        if winner and (place := position(winner.config, call.configs)) is not None:
            tuned = f"tuning.json has {describe(call.configs[place])}"
            return None if [*to_benchmark] == [place] else tuned
        if shipped.time_us is not None:
            return None
        for config in range(len(call.configs) if shipped.config is None else to_benchmark[0]):
            wanted = None if config in to_benchmark else call.wanted(config)
            if wanted and not self._known_unusable(wanted, call.device):
                return f"it lacks {describe(call.configs[config])}"
        return None

    def _missed(
        self, bundle: ServedBundle, jit: str, kernel: str, error: Error, instead: str = ""
    ) -> None:
        bundle.misses += 1
        self._checker.missed(Request(kernel, current_device().profile), error)
