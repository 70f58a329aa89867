"""The part of a trace that says what a workload asked of Triton."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kbundle.model.captured import Decision
from kbundle.model.encoding import compact, typed
from kbundle.model.kernel_source import KernelSource
from kbundle.model.specializations import Specialization


@dataclass(frozen=True)
class CapturedLaunch:
    specialization: Specialization
    source: str
    """The digest of its `KernelSource`."""
    raced: bool
    """Whether only an autotuner wanted it, which passes over what the device cannot run."""
    count: int = 0

    def to_json(self) -> dict[str, Any]:
        own = {"source": self.source, "raced": self.raced, "count": self.count}
        return {**self.specialization.to_json(), "hash": self.specialization.candidate.hash, **own}

    @classmethod
    def from_json(cls, data: Any) -> "CapturedLaunch":
        own = typed(data["source"], str), typed(data["raced"], bool), typed(data["count"], int)
        return cls(Specialization.from_json(data), *own)


@dataclass(frozen=True)
class CapturedTrace:
    settings: str
    """A digest of the recipe's keys and the winners that decided what was asked for."""
    launches: Sequence[CapturedLaunch]
    decisions: Sequence[Decision]
    sources: Mapping[str, KernelSource]
    """By digest."""
    files: Mapping[str, str]
    """The SHA-256 of each file that the sources came from."""

    def to_json(self) -> dict[str, Any]:
        def order(item: CapturedLaunch) -> tuple[str, ...]:
            return str(item.specialization.candidate), item.specialization.key, item.source

        return {
            "settings": self.settings,
            "launches": [item.to_json() for item in sorted(self.launches, key=order)],
            "decisions": sorted((item.to_json() for item in self.decisions), key=compact),
            "sources": {digest: source.to_json() for digest, source in self.sources.items()},
            "files": self.files,
        }

    @classmethod
    def from_json(cls, data: Any) -> "CapturedTrace":
        sources = {s.digest: s for s in map(KernelSource.from_json, data["sources"].values())}
        launches = tuple(map(CapturedLaunch.from_json, data["launches"]))
        if lacking := [item for item in launches if item.source not in sources]:
            raise ValueError(f"it lacks the source of {lacking[0].specialization.kernel}")
        return cls(
            settings=typed(data["settings"], str),
            launches=launches,
            decisions=tuple(map(Decision.from_json, data["decisions"])),
            sources=sources,
            files={path: typed(sha256, str) for path, sha256 in data["files"].items()},
        )
