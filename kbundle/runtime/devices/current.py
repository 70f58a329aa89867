"""Which device a call goes to. With no substitute in force, a launch pays one truth test."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kbundle.model.errors import DryRunError
from kbundle.runtime.devices.device import Device


@dataclass(frozen=True, eq=False)
class _Substitute:
    thread: threading.Thread | None
    """Who asked for it. None for the whole process, which outranks any thread."""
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
    substitutes.insert(0, _Substitute(None, device))


def current_device(ordinal: int | None = None) -> Device:
    """The substitute in force, or else a GPU: the numbered one, or this thread's."""
    if latest_first := substitutes[::-1]:
        for thread in (None, threading.current_thread()):
            for entry in latest_first:
                if entry.thread is thread:
                    return entry.device
        return latest_first[0].device
    from kbundle.runtime.devices import driver

    return driver.gpu(ordinal)


def is_dry_run() -> bool:
    """Whether launches are being dropped, so that there are no results to read."""
    return bool(substitutes)


def reachable(ordinal: int | None) -> bool:
    """Whether what belongs to this GPU, or for None to a substitute, can be used just now."""
    return (ordinal is None) == bool(substitutes)


def require_reachable(device: Device) -> None:
    """Raise if a launch was prepared on the other side of a dry run's start or end."""
    if reachable(device.ordinal):
        return
    if device.ordinal is None:
        raise DryRunError(
            "This was prepared in a dry run that has ended, so it would do nothing.",
            "Prepare it again, outside the dry run.",
        )
    raise DryRunError(
        "This was prepared for a real GPU, and a dry run is open.", "Prepare it in the dry run."
    )
