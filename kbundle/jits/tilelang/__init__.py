"""TileLang, with its compiler and its autotuner brought to kbundle's `Answers`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers

NAME = "tilelang"
"""Its row of the table."""


def install(answers: "Answers", cache: str | None) -> None:
    from kbundle.jits.tilelang import autotuning, compiling, lowering

    lowering.install()
    compiling.install(answers)
    autotuning.install(answers)
