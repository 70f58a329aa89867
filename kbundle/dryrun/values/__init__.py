"""Tracks tensors' values in a dry run. Import this only once the stand-in libraries are loaded."""

from pathlib import Path

from kbundle.dryrun.values import collectives, launches, operators, readers, sharing
from kbundle.dryrun.values.exchange import Exchange
from kbundle.dryrun.values.pointers import note_pointer

__all__ = ["install", "note_pointer"]


def install(shared: Path) -> None:
    """Start tracking values. Call this once, just after torch is imported.

    Every rank must be given the same `shared` folder.
    """
    launches.install()
    collectives.install(Exchange(shared / "exchange"))
    operators.install()
    readers.install()
    sharing.install()
