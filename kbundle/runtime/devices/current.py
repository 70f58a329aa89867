"""Tracks which device a call goes to. Outside a dry run, a launch pays one truth test."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kbundle.model.errors import DryRunError
from kbundle.runtime.devices.device import Device


@dataclass(frozen=True, eq=False)
class _Substitute:
    """A device that takes the place of the GPUs, as a dry run's does."""

    thread: threading.Thread | None
    """The thread that asked for it. None means the whole process, which outranks any thread."""
    device: Device


# A list, not one value: one thread must not end another's dry run.
substitutes: list[_Substitute] = []


@contextmanager
def substituting(device: Device) -> Iterator[None]:
    """Put `device` in the GPUs' place, for every thread that has no substitute of its own."""
    substitutes.append(entry := _Substitute(threading.current_thread(), device))
    try:
        yield
    finally:
        substitutes.remove(entry)


def substitute_throughout(device: Device) -> None:
    """Put `device` in the GPUs' place for the rest of the process, above other substitutes."""
    substitutes.insert(0, _Substitute(None, device))


def current_device(ordinal: int | None = None) -> Device:
    """Return the substitute in force, or else GPU `ordinal`, or else this thread's GPU."""
    if latest_first := substitutes[::-1]:
        for thread in (None, threading.current_thread()):
            for entry in latest_first:
                if entry.thread is thread:
                    return entry.device
        return latest_first[0].device
    from kbundle.runtime.devices import driver

    return driver.gpu(ordinal)


def is_dry_run() -> bool:
    """Return whether a dry run is in force, so that launches are dropped and give no results.

    It is true inside `dry_run`, and in a workload that `kbundle replay` or `check` runs dry. Use it
    to skip steps that read results back.
    """
    return bool(substitutes)


def reachable(ordinal: int | None) -> bool:
    """Whether the device with this ordinal can be used now. None stands for a dry device."""
    return (ordinal is None) == bool(substitutes)


def require_reachable(device: Device) -> None:
    """Raise if a dry run has begun or ended since a launch was prepared for `device`."""
    if reachable(device.ordinal):
        return
    if device.ordinal is None:
        raise DryRunError(
            "The launch was prepared in a dry run that has ended, so it would do nothing.",
            "Prepare it again, outside the dry run.",
        )
    raise DryRunError(
        "The launch was prepared for a real GPU, and a dry run is open.",
        "Prepare it in the dry run.",
    )
