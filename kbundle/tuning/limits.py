"""How long a race may take."""

from dataclasses import dataclass

from kbundle.model.records import Record


@dataclass(frozen=True)
class Limits(Record):
    budget: float = 10
    """Seconds for one bucket."""
    patience: float = 20
    """Seconds after which one run counts as hung."""
