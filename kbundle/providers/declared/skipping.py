"""Lets a dry `check` go on past a miss, so that one run shows every miss."""

from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Catalog, Family
from kbundle.model.code import Function, Variant
from kbundle.model.targets import Target
from kbundle.runtime.arguments.calls import Call
from kbundle.runtime.arguments.packing import Packing
from kbundle.runtime.devices.device import Device
from kbundle.runtime.devices.geometry import ONE, Geometry
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.residency import Lease, Loaded, Resident
from kbundle.runtime.launch.resolver import Observer, Resolution, Resolver

_NO_CODE = Function("", (), "", 0, 0)
_NOTHING = Geometry((0, 0, 0), ONE)


class Skipper(Resolver):
    """Answers every call with an empty launch."""

    def __init__(self, catalog: Catalog, source: Observer) -> None:
        super().__init__(catalog, None, [source])
        self.operations: set[Candidate] = set()
        """The made-up candidates that operations were given. Launching one is not a second miss."""

    def resolve(self, call: Call, *, checked: bool = True) -> Resolution:
        preferences = self.preferences(call)
        rules, request = preferences.rules, preferences.request
        ordinal = next(preferences.allowed(preferences.span[:1000]), preferences.span.start)
        params = {**rules.space.values(ordinal), **preferences.params, **preferences.pinned}
        candidate = Candidate(rules.name, params)
        if not checked:
            self.operations.add(candidate)
        variant = Variant(candidate, ordinal, Target(request.device.sm), _NO_CODE, -1)
        choice = Choice(self.catalog, Family(rules), request, variant, (), _NOTHING, False)
        return Resolution(self, call, choice, repeatable=False)

    def load(self, device: Device, variant: Variant) -> Resident:
        return Resident(variant.candidate, None, Loaded(device, None, 0, (), False), Lease())

    def packing(self, call: Call, function: Function) -> Packing:
        packing = Packing(call.rules, _NO_CODE, ())
        packing.converts = True  # Converting picks out the arguments that it packs: none.
        return packing
