"""How long a race may take."""

from dataclasses import dataclass

from kbundle.model.records import Record


@dataclass(frozen=True)
class Limits(Record):
    budget: float = 10
    """The seconds that one bucket's race may take."""
    patience: float = 20
    """The seconds after which one run counts as hung."""
