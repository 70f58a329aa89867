"""Launches a loaded candidate with any geometry, addresses and scalars."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from kbundle.model.code import Variant
from kbundle.model.errors import ArgumentError
from kbundle.runtime.arguments.packing import PACKING_ERRORS, Buffer, Packing
from kbundle.runtime.devices.device import Binding, Device, Node, Probe, Submit, submit_nothing
from kbundle.runtime.devices.geometry import Geometry
from kbundle.runtime.devices.workspaces import lending, note_escape, note_launch
from kbundle.runtime.launch.residency import Resident

_STREAMS = 256


class Launcher:
    """Launches one candidate for one kind of call, from any thread."""

    def __init__(
        self, device: Device, variant: Variant, packing: Packing, resident: Resident
    ) -> None:
        self.device = device
        self.variant = variant
        self.packing = packing
        self.resident = resident
        self._convert = packing.convert if packing.converts else None
        self._idle: defaultdict[int, list[BoundLaunch]] = defaultdict(list)

    def launch(self, geometry: Geometry, values: Sequence[Any], stream: int) -> None:
        """Pack the values and submit the launch. This is the hot path.

        It takes no lock: a buffer is popped from a list and appended again, and both are atomic.
        """
        idle = self._idle[stream]
        try:
            bound = idle.pop()
        except IndexError:
            # A server may make a stream for each request, and nothing says when one has gone.
            if len(self._idle) > _STREAMS:
                self._idle.clear()
            bound = BoundLaunch(self, stream)
        try:
            bound.pack(*(self._convert(values) if self._convert else values))
        except PACKING_ERRORS:
            bound.buffer.write(0, self.packing.pack(values))
        if bound.geometry is not geometry:
            bound.reshape(geometry)
        if probe := bound.probe:
            probe.ask()
            if probe.in_stream_capture:
                bound.join_graph(stream)
        if lending:
            note_launch(self.device, stream)
        if bound.submit()[0]:
            self.device.recover(bound.submit, self.variant.candidate)
        idle.append(bound)


class BoundLaunch:
    """A parameter buffer and scratch memory, with a launch bound to them on one stream."""

    def __init__(self, launcher: Launcher, stream: int) -> None:
        # Not the launcher itself: a cycle would hold the module's lease until a collection.
        self._device, self._variant = launcher.device, launcher.variant
        self._resident, self._stream = launcher.resident, stream
        self.buffer = Buffer(launcher.packing)
        self.pack = partial(launcher.packing.layout.pack_into, self.buffer.values, 0)
        self.geometry: Geometry | None = None
        self.submit: Submit = submit_nothing
        self.probe: Probe | None = None
        self._binding: Binding | None = None
        self._bound_as: tuple[object, ...] = ()
        """The binding's geometry, without its grid."""
        self._offsets, self._scratch_needs = launcher.packing.offsets, launcher.packing.scratch
        self._scratch: list[object] = []
        self._scratch_blocks = 0

    @property
    def node(self) -> Node:
        assert self.geometry is not None
        return Node(self._resident.function, self.geometry, self.buffer.address)

    def reshape(self, geometry: Geometry) -> None:
        grid, rest = geometry[0], geometry[1:]
        if self._binding and rest == self._bound_as and 0 not in grid:
            if self._scratch_needs:
                self._reserve_scratch(math.prod(grid))
            self._binding.set_grid(grid)
        else:
            self._rebind(geometry)
        self.geometry, self._bound_as = geometry, rest

    def join_graph(self, stream: int) -> None:
        """Keep the module and memory alive for another library's graph that has this launch."""
        self._resident.module.in_foreign_graph = True
        note_escape()
        parameters, values = self._variant.function.parameters, self.buffer.values
        addresses = (
            int.from_bytes(values[offset : offset + 8], "little")
            for position, offset in self._offsets.items()
            if parameters[position].may_be_address or parameters[position].kind == "scratch"
        )
        self._device.memory.keep_for_graph(stream, addresses)

    def _rebind(self, geometry: Geometry) -> None:
        if unspecified := geometry.unspecified:
            raise ArgumentError(
                f"{self._variant.candidate.kernel}: the recipe gives no "
                f"{' or '.join(unspecified)}.",
                f"Pass {', '.join(f'{name}=' for name in unspecified)} with the call.",
            )
        if geometry.empty:
            self.submit, self.probe, self._binding = submit_nothing, None, None
            return
        self._reserve_scratch(math.prod(geometry.grid))
        self._device.permit(self._resident.function, self._variant.function, geometry)
        if self._binding and self.geometry and self.geometry.cluster == geometry.cluster:
            self._binding.resize(geometry)
            return
        node = Node(self._resident.function, geometry, self.buffer.address)
        self._binding = self._device.bind(node, self._stream)
        self.submit, self.probe = (
            self._binding.submit,
            self._device.stream_capture_probe(self._stream),
        )

    def _reserve_scratch(self, blocks: int) -> None:
        if blocks <= self._scratch_blocks:
            return
        # The size at least doubles, so that a growing grid does not call the driver's allocator
        # each time.
        blocks = max(blocks, 2 * self._scratch_blocks)
        scratch = []
        for offset, size in self._scratch_needs:
            address, owner = self._device.memory.allocate(size * blocks)
            self.buffer.write(offset, address.to_bytes(8, "little"))
            scratch.append(owner)
        self._scratch, self._scratch_blocks = scratch, blocks
