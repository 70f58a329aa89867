"""Under `kbundle tune`, an autotuner's configs go to the tuner."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from kbundle.model.captured import shortage
from kbundle.model.encoding import compact, digest
from kbundle.model.targets import Target
from kbundle.model.winners import Decision
from kbundle.providers.captured.answers import Mode, Narrowed, Question, TunedCall
from kbundle.providers.captured.recorder import Recorder
from kbundle.providers.captured.winners import compiler_of, position, still_stands
from kbundle.recording.session import Participant
from kbundle.runtime.devices import driver
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.devices.driver import Gpu
from kbundle.tuning.records import Result, Timing
from kbundle.tuning.timed_race import Measure, RaceCandidate, Refused, TimedRace
from kbundle.tuning.tuner import Tuner, session_tuner


class RacingRecorder(Recorder):
    def __init__(self, participant: Participant) -> None:
        super().__init__(participant)
        self.mode = Mode.WITHHELD if self._settings.host_code else Mode.OFF

    def decide(self, question: Question, timed: Decision | None = None) -> Decision | None:
        if timed:
            self._save(question, timed)
        found = session_tuner(self._participant.session).decided(question.key, question.device)
        return Decision(found.winner.tune, found.timings or {}) if found else None

    def _save(self, question: Question, decision: Decision) -> None:
        """The first of its timings is the winner's, and the one named "default" the default's."""
        timings, device = decision.timings, question.device
        default = timings.get("default")
        result = Result(
            **vars(question.key),
            device=device,
            target=Target.native(device.sm),
            # One that is a difference of two may be under zero.
            winner=Timing(decision.config, max(next(iter(timings.values())), 0)),
            default=None if default is None else Timing(question.default, default),
            driver="CUDA {}.{}".format(*driver.version()),
            compiler=compiler_of(question.jit),
            jit=question.jit,
            timings=timings,
        )
        session_tuner(self._participant.session).save(result)

    def narrow(self, call: TunedCall) -> Narrowed:
        tuner = session_tuner(self._participant.session)
        result = tuner.settle(_ConfigRace(call, self, tuner))
        place = position(result.winner.tune, call.configs) if result else None
        # With every config out, the program meets its kernel's fault as it would without kbundle.
        return super().narrow(call) if place is None else Narrowed([place])


@dataclass(frozen=True, eq=False)
class _Config(RaceCandidate):
    place: int


class _ConfigRace(TimedRace[_Config]):
    """Outputs are not compared, since configs may rightly write different partial results."""

    def __init__(self, call: TunedCall, recorder: Recorder, tuner: Tuner) -> None:
        gpu = current_device()
        assert isinstance(gpu, Gpu)
        super().__init__(gpu, call.stream, tuner.settings.limits, tuner)
        self._call, self._recorder = call, recorder
        self.key, self.compiler = call.key, compiler_of(call.jit)
        self.space = digest(sorted(call.configs, key=compact))[:16]

    def contenders(self) -> list[_Config]:
        self._listener.status(f"compiling {len(self._call.configs)} configs")
        return self._among(range(len(self._call.configs)))

    def winner_is_current(self, result: Result) -> bool:
        place = position(result.winner.tune, self._call.configs)
        contenders = self._among([] if place is None else [place])
        return any(still_stands(result, contender.variant) for contender in contenders)

    def _among(self, places: Iterable[int]) -> list[_Config]:
        """The configs that compile, and that the device can run."""
        wanted = {place: item for place in places if (item := self._call.wanted(place))}
        results = self._recorder.compile([*wanted.values()], device := self._call.device)
        return [
            _Config(variant, self._call.configs[place], (), place)
            for place, result in zip(wanted, results, strict=True)
            if (variant := result.variant(place, place)) and not shortage(variant, device)
        ]

    def _qualify(self, contender: _Config) -> Measure:
        if not self._call.runs(contender.place):
            raise Refused("cannot be loaded")
        self._measure(contender)
        return partial(self._measure, contender)

    def _measure(self, contender: _Config) -> float:
        with self._call.trial(contender.place) as launch:
            return self._time(contender, launch)
