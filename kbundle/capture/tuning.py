"""The provider under `kbundle tune`: it races an autotuner's configs, and saves the winner."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kbundle.capture.decisions import position
from kbundle.capture.provider import Race
from kbundle.capture.recorder import Recorder
from kbundle.compiler.pool import usable_cores
from kbundle.model.captured import shortage, triton_target
from kbundle.model.code import Variant
from kbundle.model.encoding import compact, digest
from kbundle.recording.session import Participant
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.devices.driver import Gpu
from kbundle.system.locks import Lock
from kbundle.tuning.ledger import Ledger, Settings, report_to_file
from kbundle.tuning.records import Result
from kbundle.tuning.timed_race import Entrant, Measure, Refused, TimedRace


@dataclass(frozen=True, eq=False)
class _Config(Entrant):
    place: int
    source: str
    compiler: str


class _ConfigRace(TimedRace[_Config]):
    """Outputs are not compared, since configs may rightly write different partial results."""

    def __init__(self, race: Race, gpu: Gpu, ledger: Ledger) -> None:
        super().__init__(gpu, race.stream, ledger.settings.limits, ledger)
        self._autotuner = race

    def _qualify(self, entrant: _Config) -> Measure:
        if not self._autotuner.runs(entrant.place):
            raise Refused("cannot be loaded")
        self._measure(entrant)
        return partial(self._measure, entrant)

    def _measure(self, entrant: _Config) -> float:
        with self._autotuner.trial(entrant.place) as launch:
            return self._time(entrant, launch)


class Tuner(Recorder):
    _WORKERS = usable_cores()

    def __init__(self, participant: Participant) -> None:
        super().__init__(participant)
        session = participant.session
        self._ledger = Ledger(
            Settings.from_json(session.tuning), report_to_file(Path(session.folder))
        )
        self._racing = Lock()

    def narrow(self, race: Race) -> Sequence[int]:
        gpu, ledger = current_device(), self._ledger
        assert isinstance(gpu, Gpu)
        space = digest(sorted(race.configs, key=compact))[:16]
        with self._racing:
            if (
                place := self._standing(ledger.open(race.key, race.device), race, space)
            ) is not None:
                return [place]
            if gpu.capturing(race.stream):
                ledger.put_off()
                return super().narrow(race)
            ledger.status(f"compiling {len(race.configs)} configs")
            if not (entrants := self._entrants(race, range(len(race.configs)))):
                return super().narrow(race)
            origin = {"compiler": entrants[0].compiler, "source": entrants[0].source}
            timed = _ConfigRace(race, gpu, ledger)
            winner = ledger.decide(race.key, timed, entrants, space=space, **origin)
        # With every config out, the program meets its kernel's fault as it would without kbundle.
        return [(winner or entrants[0]).place]

    def _standing(self, result: Result | None, race: Race, space: str) -> int | None:
        """The recorded winner, unless its rivals or its code have changed."""
        if result is None or result.space != space:
            return None
        place = position(result.winner.tune, race.configs)
        for item in self._entrants(race, [] if place is None else [place]):
            if result.stands_for(item.variant.function.code, item.source, item.compiler):
                return place
        return None

    def _entrants(self, race: Race, places: Sequence[int]) -> list[_Config]:
        """The configs that compile, and that the device can run."""
        requests = {place: request for place in places if (request := race.request(place))}
        entrants, target = [], triton_target(race.device.sm)
        for place, outcome in zip(requests, self._compile([*requests.values()]), strict=True):
            function = next(iter(outcome.functions.values()), None)
            if function and not shortage(function, outcome.metadata, race.device):
                request = requests[place]
                variant = Variant(request.specialization.candidate, place, target, function, place)
                origin = request.source.digest, f"triton {outcome.toolchain['triton']}"
                entrants.append(_Config(variant, race.configs[place], (), place, *origin))
        return entrants
