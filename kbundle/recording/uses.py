"""A use is a candidate that a workload asked for. Journals and traces list them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kbundle.model.candidates import Bucket, Candidate, bucket_from_json, params_from_json
from kbundle.model.definitions import Definitions
from kbundle.model.encoding import typed
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target


@dataclass(frozen=True)
class Use:
    candidate: Candidate
    target: Target
    bucket: Bucket = ()
    specialized: bool = False
    """Whether the caller fixed a `tune` parameter, which leaves nothing for a race to decide."""
    specialization: Specialization | None = None
    raced: bool = False
    """Whether only an autotuner wanted it, which passes over what the device cannot run."""
    count: int = 0
    """Launches. A candidate that was only warmed or prepared has none."""

    @classmethod
    def of(cls, wanted: Specialization, *, raced: bool = False) -> "Use":
        return cls(wanted.candidate, wanted.target, specialization=wanted, raced=raced)

    @property
    def jit(self) -> str | None:
        return self.specialization.jit if self.specialization else None

    def to_json(self) -> dict[str, Any]:
        common = {"kernel": self.candidate.kernel, "hash": self.candidate.hash, "count": self.count}
        if wanted := self.specialization:
            return (
                common
                | wanted.to_json()
                | {"source": wanted.definitions.digest, "raced": self.raced}
            )
        chosen = {"params": dict(self.candidate.params), "target": str(self.target)}
        return common | chosen | {"bucket": self.bucket, "specialized": self.specialized}

    @classmethod
    def from_json(cls, data: Any, definitions: Mapping[str, Definitions], sm: int) -> "Use":
        """`definitions` are by digest."""
        kernel, count = typed(data["kernel"], str), typed(data["count"], int)
        if "source" in data:
            if data["source"] not in definitions:
                raise ValueError(f"it lacks the source of {kernel}")
            wanted = Specialization.from_json(data, definitions[data["source"]], sm)
            return replace(cls.of(wanted, raced=typed(data["raced"], bool)), count=count)
        candidate = Candidate(kernel, params_from_json(data["params"]))
        if candidate.hash != data["hash"]:
            raise ValueError(f"the hash given for {candidate} is not that of its parameters")
        target, bucket = Target.parse(data["target"]), bucket_from_json(data["bucket"])
        return cls(candidate, target, bucket, typed(data["specialized"], bool), count=count)


def merged(uses: Iterable[Use]) -> tuple[Use, ...]:
    """Each once, with its counts added up. It stays `raced` only if it always was."""
    found: dict[Use, Use] = {}
    for use in uses:
        old = found.get(key := replace(use, raced=True, count=0), key)
        found[key] = replace(use, raced=use.raced and old.raced, count=use.count + old.count)
    return tuple(found.values())
