"""Dry runs: a device that accepts everything and does nothing, and the switch to it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from kbundle.model.code import Function, Module
from kbundle.model.devices import Profile, find_device
from kbundle.model.errors import DryRunError, UsageError
from kbundle.runtime.device import SUCCESS, Device, Node, Submit
from kbundle.runtime.geometry import Geometry

PLACEHOLDER_BASE = 0x7E00_0000_0000

# A list, not a flag: one thread must not end another's dry run. Launches test its truth.
dry_runs: list["_Run"] = []


class DryDevice:
    ordinal = None

    def __init__(self, profile: Profile, *, zeros: bool = False) -> None:
        self.profile = profile
        self._zeros = zeros

    def allocate(self, size: int) -> tuple[int, object]:
        return PLACEHOLDER_BASE, None

    def read(self, address: int, size: int) -> Any:
        if not self._zeros:
            raise DryRunError(
                "A dry run has no results to read back, and a branch on made-up data would record "
                "the wrong kernels. Skip the read when kbundle.is_dry_run(), or set "
                'readback = "zeros" on the workload if no launch depends on it.'
            )
        import numpy

        return numpy.zeros(size, numpy.uint8)

    def write(self, address: int, data: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def capturing(self, stream: int) -> bool:
        return False

    def load(self, module: Module) -> None:
        pass

    def unload(self, modules: Sequence[Any]) -> bool:
        return True

    def variable(self, module: Any, symbol: str) -> int:
        return PLACEHOLDER_BASE

    def function(self, module: Any, function: Function) -> None:
        pass

    def permit(self, handle: Any, function: Function, geometry: Geometry) -> None:
        pass

    def bind(self, node: Node, stream: int) -> Submit:
        return _drop

    def capture_probe(self, stream: int) -> None:
        pass

    def recover(self, submit: Submit, what: object) -> None:
        pass

    def graph(self, nodes: Sequence[Node]) -> "_DryGraph":
        return _DryGraph()


class _DryGraph:
    def update(self, index: int) -> None:
        pass

    def launch(self, stream: int) -> None:
        _drop()


def _drop() -> tuple[int]:
    if not dry_runs:
        raise DryRunError(
            "This was prepared in a dry run that has ended, so it would do nothing. "
            "Prepare it again, outside the dry run."
        )
    return SUCCESS


@dataclass(frozen=True, eq=False)
class _Run:
    thread: threading.Thread | None
    device: DryDevice


_device_for = cache(DryDevice)


@contextmanager
def dry_run(device: str) -> Iterator[None]:
    """Resolve, check and record launches on every thread as `device` would, and drop them.

    `device` is a card ("h100") or a target ("sm_90"). Under `kbundle replay` the device being
    replayed stays in force, so a test suite that opens its own dry runs covers every device.
    """
    try:
        entry = _Run(threading.current_thread(), _device_for(find_device(device)))
    except ValueError as error:
        raise UsageError(f"dry_run: {error}") from None
    dry_runs.append(entry)
    try:
        yield
    finally:
        dry_runs.remove(entry)


def dry_run_throughout(device: DryDevice) -> None:
    dry_runs.insert(0, _Run(None, device))


def is_dry_run() -> bool:
    """Whether launches are being dropped, so that there are no results to read."""
    return bool(dry_runs)


def current_device(ordinal: int | None = None) -> Device:
    """The dry run in force, or else a GPU: the numbered one, or this thread's."""
    if open_runs := dry_runs[::-1]:
        for owner in (None, threading.current_thread()):
            for run in open_runs:
                if run.thread is owner:
                    return run.device
        return open_runs[0].device
    from kbundle.runtime import driver

    return driver.gpu(ordinal)
