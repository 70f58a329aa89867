"""Under `kbundle check`, the server tells the checker what production would meet, and goes on."""

from collections.abc import Callable, Sequence

from kbundle.model.candidates import describe
from kbundle.model.devices import Profile
from kbundle.model.errors import Error
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.winners import Decision, Winner
from kbundle.providers.captured.answers import Code, HostCodeUse, Narrowed, Question, TunedCall
from kbundle.providers.captured.options import ServeOptions
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.serving import NO_SHORTCUT, Server
from kbundle.providers.captured.winners import decision_among, own_winner, position
from kbundle.recording.journal import entry
from kbundle.recording.session import Checker
from kbundle.runtime.devices.current import current_device


class CheckedServer(Server):
    def __init__(self, checker: Checker) -> None:
        self._checker, session = checker, checker.session
        self._winners = [*map(Winner.from_json, session.providers["captured"]["winners"])]
        self._ships_host_code = bool(session.providers["captured"].get("host_code"))
        consent = self._runs_host_code = self._ships_host_code and session.host_code
        self._bundle = ServedBundle(
            ServeOptions(session.bundle, "compile", None, host_code=consent), checker.bundle
        )
        self._bundle.log, self._bundle.is_trusted = None, True
        super().__init__([self._bundle])

    def skips(self, kernel: str) -> bool:
        if skipped := super().skips(kernel):
            self._checker.journal.add(entry("skipped", kernel=kernel))
        return skipped

    def shortcut(self, jit: str, kernel: str, key: str) -> Code | None:
        """Everything is traced, so that each shortcut can be held against the result."""
        return None

    def note_shortcut(
        self, wanted: Specialization, key: str, host: Callable[[], bytes | None]
    ) -> None:
        kernel, shipped = wanted.kernel, self._variants(wanted.jit, key)
        if len(shipped) != 1:
            cause = "one key has led to several kernels" if shipped else NO_SHORTCUT
            self.note_tracing(wanted.jit, kernel, None, cause)
        elif wanted.definitions.digest not in shipped:
            how = (
                f"The bundle's shortcut for {kernel} gives other code than tracing does: something "
                "that its key does not cover has changed."
            )
            self._checker.changed(Request(kernel, current_device().profile), how)

    def narrow(self, call: TunedCall) -> Narrowed:
        """Nothing is timed, so any that production would race may be its winner."""
        entrants, kernel = self._entrants(call), call.key.kernel
        if difference := self._difference(call, entrants):
            how = f"The bundle's choice of config for {kernel} is not today's: {difference}."
            self._checker.changed(Request(kernel, call.device), how)
        chosen = self._checker.pick(filter(call.runs, entrants), entrants[0])
        return Narrowed([chosen], entrants if len(entrants) > 1 else ())

    def cover(self, call: TunedCall) -> None:
        for wanted in filter(None, map(call.wanted, range(len(call.configs)))):
            if not (
                any(self._finds(wanted, call.device)) or self._known_unusable(wanted, call.device)
            ):
                self._miss(wanted, call.device)

    def note_dependence(self, kernel: str, rivals: int) -> None:
        self._checker.ask_for_rounds(kernel, rivals)

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        """So that each miss is placed at the line that launches it."""
        return False

    def decision(self, question: Question) -> Decision | None:
        kernel, tuned = question.key.kernel, decision_among(self._winners, question)
        shipped = super().decision(question) or Decision(question.default)
        if tuned and Decision(tuned.config or {}, tuned.timings or {}) != shipped:
            how = f"The bundle's decision for {kernel} is not the one in tuning.json."
            self._checker.changed(Request(kernel, question.device), how)
        return shipped

    def use_of_host_code(self) -> HostCodeUse:
        return "runs" if self._runs_host_code else "keeps" if self._ships_host_code else "none"

    def note_host_code(self, jit: str, name: str, key: str, variant: str, data: bytes) -> None:
        """Without consent everything is made afresh, and then looked for in the index."""
        shipped = {other.partition("/")[0] for other in self._variants(jit, key)}
        if shipped and variant.partition("/")[0] not in shipped:
            self.note_tracing(jit, name, None, "the bundle has it for other sizes")

    def note_tracing(self, jit: str, name: str, key: str | None, cause: str) -> None:
        is_there = key and not self._runs_host_code and self._variants(jit, key)
        if self._ships_host_code and not is_there:
            request = Request(name, current_device().profile)
            self._checker.traced(request, f"{name} would be traced, since {cause}.")

    def _variants(self, jit: str, key: str) -> set[str]:
        assert self._bundle.host is not None
        return self._bundle.host.variants(jit, key, current_device().profile)

    def _difference(self, call: TunedCall, entrants: Sequence[int]) -> str | None:
        shipped = next(self._bundle.winners(call), None)
        if shipped is None or shipped.key != call.key or not self._has(call, entrants[0]):
            return None
        winner = own_winner(self._winners, call)
        if winner and (place := position(winner.config, call.configs)) is not None:
            tuned = f"tuning.json has {describe(call.configs[place])}"
            return None if [*entrants] == [place] else tuned
        if shipped.time_us is not None:
            return None
        for config in range(len(call.configs) if shipped.config is None else entrants[0]):
            wanted = None if config in entrants else call.wanted(config)
            if wanted and not self._known_unusable(wanted, call.device):
                return f"it lacks {describe(call.configs[config])}"
        return None

    def _missed(self, bundle: ServedBundle, jit: str, kernel: str, error: Error) -> None:
        bundle.misses += 1
        self._checker.missed(Request(kernel, current_device().profile), error)
