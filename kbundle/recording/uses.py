"""A use is a candidate that a workload asked for. Journals and traces list them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbundle.model.candidates import Bucket, Candidate, Params
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.records import decoded
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.recording.journal import Entries, of_kind


@dataclass(frozen=True)
class Use:
    candidate: Candidate
    target: Target
    bucket: Bucket = ()
    specialized: bool = False
    """Whether the caller fixed a `tune` parameter, which leaves nothing for a race to decide."""
    specialization: Specialization | None = None
    raced: bool = False
    """Whether only an autotuner's race wanted it. A race skips what the device cannot run."""
    count: int = 0
    """The number of launches. A candidate that was only warmed or prepared has none."""

    @classmethod
    def of(cls, wanted: Specialization, *, raced: bool = False) -> "Use":
        return cls(wanted.candidate, wanted.target, specialization=wanted, raced=raced)

    @property
    def jit(self) -> str | None:
        return self.specialization.jit if self.specialization else None

    @property
    def definitions(self) -> str | None:
        """The digest of the definitions, which tells apart candidates that share a stable hash."""
        return self.specialization.definitions.digest if self.specialization else None

    def to_json(self) -> dict[str, Any]:
        common = {"kernel": self.candidate.kernel, "hash": self.candidate.hash, "count": self.count}
        if wanted := self.specialization:
            own = {"source": wanted.definitions.digest, "raced": self.raced}
            return common | wanted.to_json() | own
        chosen = {"params": dict(self.candidate.params), "target": str(self.target)}
        return common | chosen | {"bucket": self.bucket, "specialized": self.specialized}

    @classmethod
    def from_json(cls, data: Any, definitions: Mapping[str, Definitions], sm: int) -> "Use":
        """Read a use, and look up a captured kernel's `definitions` by their digest."""
        kernel, count = typed(data["kernel"], str), typed(data["count"], int)
        if "source" in data:
            if data["source"] not in definitions:
                raise ValueError(f"it lacks the source of {kernel}")
            wanted = Specialization.from_json(data, definitions[data["source"]], sm)
            return replace(cls.of(wanted, raced=typed(data["raced"], bool)), count=count)
        candidate = Candidate(kernel, decoded(Params, data["params"]))
        if candidate.hash != data["hash"]:
            raise ValueError(f"the hash given for {candidate} is not that of its parameters")
        target, bucket = Target.parse(data["target"]), decoded(Bucket, data["bucket"])
        return cls(candidate, target, bucket, typed(data["specialized"], bool), count=count)


def uses_by_device(entries: Entries) -> dict[Profile, tuple[Use, ...]]:
    """Merge the journalled uses and add up their counts. A use is `raced` only if it always was."""
    definitions = {d.digest: d for d in map(Definitions.from_json, of_kind("definitions", entries))}
    found: dict[Profile, dict[Use, Use]] = {}
    for entry, count in entries:
        if entry["kind"] == "use":
            uses = found.setdefault(device := Profile.from_json(entry["device"]), {})
            use = Use.from_json(entry["use"], definitions, device.sm)
            old = uses.get(key := replace(use, raced=True), key)
            uses[key] = replace(use, raced=use.raced and old.raced, count=count + old.count)
    return {device: tuple(uses.values()) for device, uses in found.items()}
