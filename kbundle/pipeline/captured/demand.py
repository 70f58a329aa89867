"""Collects the captured candidates that traces and miss logs ask for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kbundle.model.captured import CaptureSettings, Decision, triton_target
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact
from kbundle.model.kernel_source import KernelSource
from kbundle.model.requests import CapturedRequest
from kbundle.model.specializations import Constant, Specialization
from kbundle.model.targets import Target
from kbundle.recording.captured import CapturedTrace

_MANY_VALUES = 3


class Wanted(NamedTuple):
    specialization: Specialization
    source: str
    target: Target


@dataclass
class Need:
    reasons: set[str] = field(default_factory=set)
    devices: set[Profile] = field(default_factory=set)
    optional: bool = True
    """Whether it is of no use on a device that cannot run it."""


class Demand:
    def __init__(self, settings: CaptureSettings) -> None:
        self.settings = settings
        self.needs: defaultdict[Wanted, Need] = defaultdict(Need)
        self.sources: dict[str, KernelSource] = {}
        self.decisions: dict[bytes, Decision] = {}
        self._today: defaultdict[str, dict[str, KernelSource]] = defaultdict(dict)

    def know(self, traces: Iterable[tuple[CapturedTrace, set[str]]]) -> None:
        """Learn today's sources of kernels not yet known, from traces and their edited files."""
        known = set(self._today)
        for trace, edited in traces:
            for item in trace.launches:
                kernel, source = item.specialization.kernel, trace.sources[item.source]
                if kernel not in known and edited.isdisjoint(f for f, _ in source.places.values()):
                    self._today[kernel][item.source] = source

    def knows(self, kernel: str) -> bool:
        return bool(self._today.get(kernel))

    def add_trace(self, trace: CapturedTrace, device: Profile, reason: str) -> None:
        for item in trace.launches:
            request = CapturedRequest(device, item.specialization, trace.sources[item.source])
            self.add(request, reason, optional=item.raced)
        for decision in trace.decisions:
            self.decisions.setdefault(compact([vars(decision.key), device.name]), decision)

    def add(self, request: CapturedRequest, reason: str, *, optional: bool = False) -> None:
        if self.settings.skips(request.kernel):
            return
        specialization, target = request.specialization, triton_target(request.device.sm)
        reasons = {specialization: (reason, optional)}
        if self.settings.generic:
            reasons.setdefault(specialization.generic(), ("generic = true", True))
        for source in self._sources_for(request):
            self.sources.setdefault(source.digest, source)
            for item, (why, spare) in reasons.items():
                need = self.needs[Wanted(item, source.digest, target)]
                need.reasons.add(why)
                need.devices.add(request.device)
                need.optional &= spare

    def varying_constants(self) -> Iterable[tuple[str, str, list[str]]]:
        """Each kernel and constant that took many values, where no autotuner chose them."""
        tuned = {(d.key.kernel, name) for d in self.decisions.values() for name in d.config or ()}
        values: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for (specialization, _, _), need in self.needs.items():
            for name, argument in specialization.arguments.items():
                if isinstance(argument, Constant) and not need.optional:
                    values[specialization.kernel, name].add(str(argument))
        for (kernel, name), seen in sorted(values.items()):
            if len(seen) >= _MANY_VALUES and (kernel, name) not in tuned:
                yield kernel, name, sorted(seen, key=lambda text: (len(text), text))

    def _sources_for(self, request: CapturedRequest) -> list[KernelSource]:
        """A request that was made before an edit is for the kernel as it is today."""
        today, own = self._today.get(request.kernel, {}), request.source
        if own.digest in today or not today:
            return [own]
        # The same functions with other values around them are another closure, not an edit.
        sibling = any(source.texts == own.texts for source in today.values())
        return [*today.values(), own] if sibling else list(today.values())
