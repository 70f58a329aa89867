"""The server under `kbundle check`: it journals what production would meet, and goes on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kbundle.capture.decisions import nearest_first, position
from kbundle.capture.launching import Order
from kbundle.capture.provider import Code, Compilation, Race
from kbundle.capture.serving import Server
from kbundle.capture.shelf import Shelf, differences, spelled
from kbundle.model.candidates import describe
from kbundle.model.captured import CapturedVariant, Decision, triton_target
from kbundle.model.errors import Error
from kbundle.model.requests import CapturedRequest
from kbundle.recording.journal import entry
from kbundle.recording.session import Participant
from kbundle.runtime.devices.current import current_device


class Checker(Server):
    def __init__(self, participant: Participant) -> None:
        self._participant, capture = participant, participant.session.capture
        assert capture is not None
        self._winners = [Decision.from_json(item) for item in capture["winners"]]
        self._shelf = Shelf(Order(participant.session.bundle, "compile", None), participant.bundle)
        self._shelf.log = None
        super().__init__([self._shelf])

    def code(self, compilation: Compilation) -> Code | None:
        if (code := super().code(compilation)) is None:
            return None
        count = partial(self._participant.journal.add, entry("launch"))
        count(0)
        return replace(code, on_launch=count)

    def narrow(self, race: Race) -> Sequence[int]:
        """One config, since nothing is timed."""
        entrants = super().narrow(race)
        if difference := self._difference(race, entrants):
            message = (
                f"The bundle's choice of config for {race.key.kernel} is not today's: {difference}."
            )
            self._participant.report("changed", race.key.kernel, race.device, message)
        return [next((config for config in entrants if race.runs(config)), entrants[0])]

    def _difference(self, race: Race, entrants: Sequence[int]) -> str | None:
        key, target = race.key, triton_target(race.device.sm)
        shipped = next(self._shelf.decisions(key, race.device), None)
        if shipped is None or shipped.key != key or not self._has(race, entrants[0]):
            return None
        winner = next(nearest_first(self._winners, key, race.device, target), None)
        if (
            winner
            and winner.key == key
            and (place := position(winner.config, race.configs)) is not None
        ):
            same = list(entrants) == [place]
            return None if same else f"tuning.json has {describe(race.configs[place])}"
        if shipped.time_us is not None:
            return None
        for config in range(len(race.configs) if shipped.config is None else entrants[0]):
            request = None if config in entrants else race.request(config)
            if request and not self._shelf.known_unusable(request):
                return f"it lacks {describe(race.configs[config])}"
        return None

    def _approximated(self, shelf: Shelf, request: CapturedRequest, found: CapturedVariant) -> None:
        wanted, got = request.specialization.candidate, found.variant.candidate
        names = differences(got, wanted)
        message = (
            f"{request.kernel} with {spelled(wanted, names)} runs code for {spelled(got, names)}."
        )
        self._participant.report("approximate", request.kernel, request.device, message)

    def _missed(self, shelf: Shelf, kernel: str, subject: str, error: Error) -> None:
        shelf.misses += 1
        self._participant.report("miss", kernel, current_device().profile, str(error))
