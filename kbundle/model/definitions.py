"""A captured kernel's code, complete enough to compile on a machine that lacks its program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kbundle.model.encoding import digest, typed

Places = Mapping[str, tuple[str, int]]


@dataclass(frozen=True, eq=False)
class Definitions:
    digest: str
    """The digest of the payload. A bundle keeps only this field."""
    payload: Mapping[str, Any] = field(default_factory=dict)
    """JSON that only its JIT's adapter reads. It names no path or line, so moving a function
    changes nothing."""
    places: Places = field(default_factory=dict)
    """The file and line of each definition, for messages and to tell when one was edited."""

    @classmethod
    def of(cls, payload: Mapping[str, Any], places: Places) -> "Definitions":
        return cls(digest(payload), payload, places)

    @property
    def files(self) -> set[str]:
        return {file for file, _ in self.places.values()}

    def to_json(self) -> dict[str, Any]:
        return {"definitions": self.payload, "places": self.places}

    @classmethod
    def from_json(cls, data: Any) -> "Definitions":
        places = {n: (typed(file, str), typed(at, int)) for n, (file, at) in data["places"].items()}
        return cls.of(typed(data["definitions"], dict), places)
