"""Lends pooled memory to operations, so that a repeated call neither allocates nor frees.

Reuse is safe only while all work on the memory is on the operation's stream. Memory that may have
been used anywhere else becomes an ordinary allocation. With no workspace lent, a launch pays one
truth test.
"""

import threading
from contextlib import suppress

from kbundle.model.errors import DriverError
from kbundle.runtime.devices.device import Block, Device


class _Running(threading.local):
    operation: "tuple[Device, int] | Workspace | None" = None
    """The innermost operation's device and stream, or its workspace once it allocates."""


running = _Running()
lending: list["Workspace"] = []
"""The open workspaces of all threads, which still track where their memory is used."""


class Workspace:
    """Tracks the memory that one call of an operation allocates."""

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
        # Launches do this too, but cannot see memory that goes to another library's kernel or
        # inside a struct.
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
        """Stop tracking, and turn the blocks that are still lent into ordinary allocations.

        They may then be used on any stream, so this waits for their earlier users.
        """
        if self._following:
            self._following = False
            lending.remove(self)
            while self._lent:
                self._lent.pop().synchronize()


class _Loan:
    def __init__(self, workspace: Workspace, block: Block) -> None:
        self._workspace, self._block = workspace, block

    def __del__(self) -> None:
        self._workspace.take_back(self._block)


def allocate(device: Device, size: int, *, reuse: bool) -> tuple[int, object]:
    """Return an address, and an owner that frees or pools the memory when it is collected."""
    operation = running.operation
    if isinstance(operation, tuple):
        operation = running.operation = Workspace(*operation)
    if operation and operation.device is device:
        return operation.allocate(size, reuse=reuse)
    return device.memory.allocate(size)


def note_launch(device: Device, stream: int) -> None:
    """Close those of this thread's workspaces that belong to another device or stream."""
    for workspace in _on_this_thread():
        # 0 and 1 are both the legacy stream.
        if workspace.device is not device or (workspace.stream or 1) != (stream or 1):
            workspace.close()


def note_escape() -> None:
    """Close this thread's workspaces, since their arrays may now be used out of kbundle's sight."""
    for workspace in _on_this_thread():
        workspace.close()


def _on_this_thread() -> list[Workspace]:
    thread = threading.get_ident()
    return [workspace for workspace in lending[:] if workspace.thread == thread]
