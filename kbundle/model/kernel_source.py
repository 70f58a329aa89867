"""A captured kernel's code, complete enough to compile on a machine that lacks its program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kbundle.model.encoding import digest, typed


@dataclass(frozen=True, eq=False)
class KernelSource:
    definitions: Mapping[str, Any]
    """JSON: the function, all that it calls, and the globals that they read. It names no path or
    line, so moving any of them changes nothing."""
    places: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """The file and line of each definition, for messages and to tell when one was edited."""

    @cached_property
    def digest(self) -> str:
        return digest(self.definitions)

    @property
    def texts(self) -> set[str]:
        """Of its functions. Closures from one factory have the same, and differ in values."""
        return {item["source"] for item in self.definitions["defined"].values() if "source" in item}

    def to_json(self) -> dict[str, Any]:
        return {"definitions": self.definitions, "places": self.places}

    @classmethod
    def from_json(cls, data: Any) -> "KernelSource":
        places = {
            name: (typed(file, str), typed(line, int))
            for name, (file, line) in data["places"].items()
        }
        source = cls(typed(data["definitions"], dict), places)
        if not source.texts:
            raise ValueError("a kernel's source has no function")
        return source
