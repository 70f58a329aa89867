"""The values in a dry run over the stand-in libraries. Import this only after they are loaded."""

from pathlib import Path

from kbundle.dryrun.values import collectives, launches, operators, readers, sharing
from kbundle.dryrun.values.exchange import Exchange
from kbundle.dryrun.values.pointers import note_pointer

__all__ = ["install", "note_pointer"]


def install(shared: Path) -> None:
    """Call it once, on importing torch. Every rank must be given the same `shared` folder."""
    launches.install()
    collectives.install(Exchange(shared / "exchange"))
    operators.install()
    readers.install()
    sharing.install()
