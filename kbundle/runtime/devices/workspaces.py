"""Lends operations their workspaces, so that a repeated call neither allocates nor frees.

Reuse rests on the order of one stream: the operation's. Memory that may have gone anywhere else
becomes an ordinary allocation. With no workspace lent, a launch pays one truth test.
"""

import threading
from contextlib import suppress

from kbundle.model.errors import DriverError
from kbundle.runtime.devices.device import Block, Device


class _Running(threading.local):
    operation: "tuple[Device, int] | Workspace | None" = None
    """The innermost one's device and stream, until it first allocates."""


running = _Running()
lending: list["Workspace"] = []
"""Those of every thread that are still following their memory."""


class Workspace:
    """What one call of an operation allocates."""

    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream, self.thread = device, stream, threading.get_ident()
        self._lent: set[Block] = set()
        self._following = True
        lending.append(self)

    def allocate(self, size: int, *, reuse: bool) -> tuple[int, object]:
        memory = self.device.memory
        if reuse and self._following and (block := memory.borrow(size, self.stream)):
            self._lent.add(block)
            return block.address, _Loan(self, block)
        address, owner = memory.allocate(size)
        # Here as well as at launches, for the sake of other libraries' kernels and of structs.
        if self.device.in_stream_capture(self.stream):
            memory.keep_for_graph(self.stream, [address])
        return address, owner

    def take_back(self, block: Block) -> None:
        if block in self._lent:
            self._lent.discard(block)
            if threading.get_ident() == self.thread:
                with suppress(DriverError):
                    self.device.memory.give_back(block, self.stream)

    def close(self) -> None:
        """Give up what is still lent, once its earlier users are done: it may now go anywhere."""
        if self._following:
            self._following = False
            lending.remove(self)
            while self._lent:
                self._lent.pop().settle()


class _Loan:
    def __init__(self, workspace: Workspace, block: Block) -> None:
        self._workspace, self._block = workspace, block

    def __del__(self) -> None:
        self._workspace.take_back(self._block)


def allocate(device: Device, size: int, *, reuse: bool) -> tuple[int, object]:
    """An address, and an owner whose death frees it or returns it for the next call."""
    operation = running.operation
    if isinstance(operation, tuple):
        operation = running.operation = Workspace(*operation)
    if operation and operation.device is device:
        return operation.allocate(size, reuse=reuse)
    return device.memory.allocate(size)


def note_launch(device: Device, stream: int) -> None:
    for workspace in _on_this_thread():
        # 0 and 1 are both the legacy stream.
        if workspace.device is not device or (workspace.stream or 1) != (stream or 1):
            workspace.close()


def note_escape() -> None:
    """This thread's arrays may now be used where launches are not followed."""
    for workspace in _on_this_thread():
        workspace.close()


def _on_this_thread() -> list[Workspace]:
    thread = threading.get_ident()
    return [workspace for workspace in lending[:] if workspace.thread == thread]
