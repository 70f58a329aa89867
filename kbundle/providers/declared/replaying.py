"""Makes a workload's declared kernels follow the current recipe, or checks them against it."""

from dataclasses import replace
from functools import cached_property

from kbundle.bundle.format import family_from_record
from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.encoding import digest
from kbundle.model.errors import KernelMissingError
from kbundle.model.requests import Request
from kbundle.providers.declared.preferred import how_choice_differs, passed_over
from kbundle.providers.declared.skipping import Skipper
from kbundle.recording.journal import entry
from kbundle.recording.session import Checker, Participant
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.resolver import Observer, Resolver
from kbundle.system.locks import once


def observer_for(participant: Participant) -> Observer:
    observer = (_ShippedRules if isinstance(participant, Checker) else _CurrentRules)(participant)
    participant.reviewers.append(lambda made: None if made.request.jit else observer.review(made))
    return observer


class _CurrentRules(Observer):
    """Dispatches by the current rules and winners, and journals what even those cannot serve."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._families = participant, dict[str, Family]()

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        return self._current_family(kernel) or stored

    def missed(self, request: Request, error: KernelMissingError) -> Resolver | None:
        self._exempt(request, Exemptions(known_misses=frozenset([digest(request.to_json())])))
        return None

    def review(self, choice: Choice) -> str | None:
        family = self._current_family(choice.request.kernel) or choice.family
        if unusable := passed_over(family, choice):
            self._exempt(choice.request, Exemptions(frozenset(unusable)))
        return None

    def _exempt(self, request: Request, exemptions: Exemptions) -> None:
        about = {"device": request.device.to_json(), "kernel": request.kernel}
        self._participant.journal.add(entry("exempt", **about, exemptions=exemptions.to_json()))

    def _current_family(self, kernel: str) -> Family | None:
        records = self._participant.session.providers["declared"]["families"]
        if kernel not in self._families and kernel in records:
            self._families[kernel] = family_from_record(["kernel", kernel], records[kernel])
        return self._families.get(kernel)


class _ShippedRules(_CurrentRules):
    """Dispatches as production would, and tells the checker where the current recipe differs."""

    def family(self, kernel: str, stored: Family | None) -> Family | None:
        if stored is None and (today := self._current_family(kernel)):
            return Family(replace(today.rules, targets=()))
        return stored

    def missed(self, request: Request, error: KernelMissingError) -> Resolver | None:
        shipped = self._participant.bundle.family(request.kernel)
        if shipped and digest(request.to_json()) in shipped.exemptions.known_misses:
            return None
        if Candidate(request.kernel, request.pinned) not in self._skipper.operations:
            self._participant.missed(request, error)
        return self._skipper if self._participant.session.device else None

    def review(self, choice: Choice) -> str | None:
        today, got = self._current_family(choice.request.kernel) or choice.family, choice.variant
        difference = how_choice_differs(today, choice.family, choice)
        return difference and f"The call gets {got.candidate} for {got.target}, but {difference}."

    @cached_property
    @once
    def _skipper(self) -> Skipper:
        return Skipper(self._participant.bundle, self)
