"""Traces: what one workload launched on one device, as sorted and diffable JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import (
    Bucket,
    Candidate,
    bucket_from_json,
    bucket_order,
    params_from_json,
)
from kbundle.model.captured import triton_target
from kbundle.model.catalog import Exemptions
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest, parse_record, reading_record, typed
from kbundle.model.rules import Rules
from kbundle.model.targets import Target, fitting
from kbundle.model.winners import Winner, applicable
from kbundle.recording.captured import CapturedTrace
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-trace"
VERSION = 2
"""Only captured kernels need it, so a trace without them is still written as version 1."""


@dataclass(frozen=True)
class Launched:
    candidate: Candidate
    target: Target
    bucket: Bucket
    specialized: bool
    """Whether the caller fixed a `tune` parameter, which leaves nothing for a race to decide."""
    count: int = 0
    """Launches. A candidate that was only warmed or prepared has none."""

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.candidate.kernel,
            "params": dict(self.candidate.params),
            "hash": self.candidate.hash,
            "target": str(self.target),
            "bucket": self.bucket,
            "specialized": self.specialized,
            "count": self.count,
        }

    @classmethod
    def from_json(cls, data: Any) -> "Launched":
        candidate = Candidate(typed(data["kernel"], str), params_from_json(data["params"]))
        if candidate.hash != data["hash"]:
            raise ValueError(f"the hash given for {candidate} is not that of its parameters")
        target, bucket = Target.parse(data["target"]), bucket_from_json(data["bucket"])
        return cls(
            candidate, target, bucket, typed(data["specialized"], bool), typed(data["count"], int)
        )


@dataclass(frozen=True)
class DispatchDigest:
    """What one kernel's choices rested on."""

    rules: str
    winners: str
    exemptions: Exemptions = field(default_factory=Exemptions)
    obstacles: str = ""
    """A digest of what made candidates unusable, which an edit to the source may remove."""

    @classmethod
    def of(cls, rules: Rules, winners: Iterable[Winner], device: Profile) -> "DispatchDigest":
        """Digests of just what dispatch on `device` reads: tuning another GPU is no change."""
        targets = fitting(rules.targets, device.sm)
        groups: dict[int, list[Winner]] = {}
        for winner in winners:
            groups.setdefault(rules.combination(winner.ordinal), []).append(winner)
        tables = [
            sorted(table.items(), key=lambda item: bucket_order(item[0]))
            for combination, group in sorted(groups.items())
            for target in targets
            if (table := applicable(group, rules.span(combination), device, target))
        ]
        # A replay has every candidate, so it makes no use of `multiples`.
        read = replace(rules, targets=tuple(targets), multiples=())
        return cls(digest(read.to_json()), digest(tables))

    def to_json(self) -> dict[str, Any]:
        return {
            "rules": self.rules,
            "winners": self.winners,
            "excused": self.exemptions.to_json(),
            "obstacles": self.obstacles,
        }

    @classmethod
    def from_json(cls, data: Any) -> "DispatchDigest":
        rules, winners = typed(data["rules"], str), typed(data["winners"], str)
        exemptions = Exemptions.from_json(data["excused"])
        return cls(rules, winners, exemptions, typed(data["obstacles"], str))


@dataclass(frozen=True)
class Trace:
    workload: str
    device: Profile
    launches: tuple[Launched, ...]
    kernels: Mapping[str, DispatchDigest]
    on_device: bool = False
    zeros: bool = False
    command: tuple[str, ...] | None = None
    """Set where the workload came from the command line and not from the recipe."""
    definition: str | None = None
    """Otherwise, a digest of the workload's table."""
    captured: CapturedTrace | None = None
    folder: str = "."
    """Where a `command` ran, from the recipe's folder."""

    @property
    def file_name(self) -> str:
        return f"{self.workload}.{self.device.id}.json"

    @property
    def count(self) -> int:
        """Of launches."""
        captured = self.captured.launches if self.captured else ()
        return sum(item.count for item in self.launches) + sum(item.count for item in captured)

    def candidates(self) -> set[tuple[Candidate, Target]]:
        captured, target = (
            self.captured.launches if self.captured else (),
            triton_target(self.device.sm),
        )
        declared = {(item.candidate, item.target) for item in self.launches}
        return declared | {(item.specialization.candidate, target) for item in captured}

    def write(self, path: Path) -> None:
        def order(item: Launched) -> tuple[object, ...]:
            candidate, bucket = item.candidate, bucket_order(item.bucket)
            return str(candidate), candidate.hash, item.target, bucket, item.specialized

        fields: dict[str, Any] = {
            "workload": self.workload,
            "command": self.command,
            "definition": self.definition,
            "device": self.device.to_json(),
            "on_device": self.on_device,
            "readback": "zeros" if self.zeros else "error",
            "kernels": {name: item.to_json() for name, item in self.kernels.items()},
            "launches": [item.to_json() for item in sorted(self.launches, key=order)],
        }
        if self.folder != ".":
            fields["folder"] = self.folder
        if self.captured:
            fields["captured"] = self.captured.to_json()
        write_record(path, FORMAT, VERSION if self.captured else 1, fields)

    @classmethod
    def read(cls, path: Path, text: str | None = None) -> "Trace":
        """`text` is the file's, if it has been read already."""
        with reading_record(path, "trace", "Remove it, or run `kbundle replay` to make it again."):
            data = parse_record(read_text(path) if text is None else text, FORMAT, VERSION)
            kernels = {name: DispatchDigest.from_json(k) for name, k in data["kernels"].items()}
            launches = tuple(map(Launched.from_json, typed(data["launches"], list)))
            if orphans := {item.candidate.kernel for item in launches} - kernels.keys():
                raise ValueError(f"it does not say under which rules {min(orphans)} was chosen")
            command = data["command"]
            return cls(
                workload=typed(data["workload"], str),
                device=Profile.from_json(data["device"]),
                launches=launches,
                kernels=kernels,
                on_device=typed(data["on_device"], bool),
                zeros=data["readback"] == "zeros",
                command=command and tuple(typed(word, str) for word in command),
                definition=typed(data["definition"], str, type(None)),
                captured=CapturedTrace.from_json(data["captured"]) if "captured" in data else None,
                folder=typed(data.get("folder", "."), str),
            )
