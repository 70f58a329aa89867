"""A resolved and checked call, ready to be launched with new addresses and scalars."""

import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from kbundle.model.errors import ArgumentError
from kbundle.runtime.calls import Call
from kbundle.runtime.device import Node, Probe, Submit, submit_nothing
from kbundle.runtime.dispatch import Choice
from kbundle.runtime.packing import Buffer, Packing
from kbundle.runtime.recorder import note, sinks
from kbundle.runtime.residency import Resident

_STREAMS = 256


class Plan:
    """Holds none of the call's arrays, so remembering it keeps no memory alive."""

    def __init__(self, call: Call, choice: Choice, packing: Packing, resident: Resident) -> None:
        if unspecified := choice.geometry.unspecified:
            raise ArgumentError(
                f"{call.rules.name}: the recipe gives no {' or '.join(unspecified)}. "
                f"Pass {', '.join(f'{name}=' for name in unspecified)} with the call."
            )
        self.device = call.device
        self.choice = choice
        self.packing = packing
        self.resident = resident
        self._convert = packing.convert if packing.converters else None
        self._idle: defaultdict[int, list[Slot]] = defaultdict(list)

    def launch(self, values: Sequence[Any], stream: int) -> None:
        """The hot path. A slot is taken off a list and put back, since both are atomic."""
        idle = self._idle[stream]
        try:
            slot = idle.pop()
        except IndexError:
            # A server may make a stream for each request, and nothing says when one has gone.
            if len(self._idle) > _STREAMS:
                self._idle.clear()
            slot = Slot(self, stream)
        try:
            slot.pack(*(self._convert(values) if self._convert else values))
        except (struct.error, OverflowError, ValueError, TypeError):
            slot.buffer.write(0, self.packing.pack(values))
        if slot.probe and slot.probe()[1]:
            slot.on_capture()
        if slot.submit()[0]:
            self.device.recover(slot.submit, self.choice.variant.candidate)
        idle.append(slot)
        if sinks:
            note(self.choice, 1)


class Slot:
    """A parameter buffer with a launch bound to it, on one stream."""

    __slots__ = ("buffer", "node", "on_capture", "pack", "probe", "scratch", "submit")

    def __init__(self, plan: Plan, stream: int) -> None:
        device, geometry, function = plan.device, plan.choice.geometry, plan.choice.variant.function
        self.buffer = Buffer(plan.packing)
        self.pack = partial(plan.packing.layout.pack_into, self.buffer.values, 0)
        self.node = Node(plan.resident.function, geometry, self.buffer.address)
        self.scratch: list[object] = []
        self.submit: Submit = submit_nothing
        self.probe: Probe | None = None
        if geometry.empty:
            return
        for position, parameter in enumerate(function.parameters):
            if parameter.scratch:
                address, owner = device.allocate(parameter.scratch * math.prod(geometry.grid))
                self.buffer.write(plan.packing.offsets[position], address.to_bytes(8, "little"))
                self.scratch.append(owner)
        device.permit(plan.resident.function, function, geometry)
        key = id(self.scratch) if self.scratch else 0
        self.on_capture = partial(plan.resident.module.captured.__setitem__, key, self.scratch)
        self.submit = device.bind(self.node, stream)
        self.probe = device.capture_probe(stream)
