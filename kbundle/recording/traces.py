"""Traces: what one workload launched on one device, as sorted and diffable JSON."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbundle.model.candidates import bucket_order
from kbundle.model.catalog import Exemptions
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, digest, parse_record, reading_record, typed
from kbundle.model.errors import StaleError
from kbundle.model.rules import Rules
from kbundle.model.tags import NEWEST_VERSION, format_version
from kbundle.model.targets import fitting
from kbundle.model.winners import Winner, applicable
from kbundle.recording.uses import Use
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-trace"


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
class CaptureDigest:
    """What the JITs' requests rested on, and what their autotuners were told."""

    settings: str
    """A digest of the recipe's keys and the tuned winners."""
    files: Mapping[str, str]
    """The SHA-256 of each file that the definitions came from."""
    winners: tuple[Winner, ...]


@dataclass(frozen=True)
class Trace:
    workload: str
    device: Profile
    uses: tuple[Use, ...]
    kernels: Mapping[str, DispatchDigest] = field(default_factory=dict)
    capture: CaptureDigest | None = None
    on_device: bool = False
    zeros: bool = False
    command: tuple[str, ...] | None = None
    """Set where the workload came from the command line and not from the recipe."""
    definition: str | None = None
    """Otherwise, a digest of the workload's table."""
    folder: str = "."
    """Where a `command` ran, from the recipe's folder."""

    @property
    def file_name(self) -> str:
        return f"{self.workload}.{self.device.id}.json"

    @property
    def label(self) -> str:
        return f"{self.workload} on {self.device.id}"

    def stale(self, path: Path, cause: str) -> StaleError:
        words = [
            "kbundle",
            "replay",
            *["--on-device"] * self.on_device,
            "--workload",
            self.workload,
        ]
        words += ["--", *self.command] if self.command else []
        return StaleError(f"{path} {cause}.", f"Run `{shlex.join(words)}`.")

    def write(self, path: Path) -> None:
        uses = sorted(self.uses, key=_order)
        fields: dict[str, Any] = {
            "workload": self.workload,
            "command": self.command,
            "definition": self.definition,
            "device": self.device.to_json(),
            "on_device": self.on_device,
            "readback": "zeros" if self.zeros else "error",
            "kernels": {name: item.to_json() for name, item in self.kernels.items()},
            "launches": [use.to_json() for use in uses if not use.jit],
        }
        if self.folder != ".":
            fields["folder"] = self.folder
        if self.capture:
            definitions = (use.specialization.definitions for use in uses if use.specialization)
            fields["captured"] = {
                "settings": self.capture.settings,
                "files": self.capture.files,
                "decisions": sorted((item.to_json() for item in self.capture.winners), key=compact),
                "launches": [use.to_json() for use in uses if use.jit],
                "sources": {item.digest: item.to_json() for item in definitions},
            }
        version = max(format_version(use.jit for use in uses), 2 if self.capture else 1)
        write_record(path, FORMAT, version, fields)

    @classmethod
    def read(cls, path: Path, text: str | None = None) -> "Trace":
        """`text` is the file's, if it has been read already."""
        with reading_record(path, "trace", "Remove it, or run `kbundle replay` to make it again."):
            data = parse_record(read_text(path) if text is None else text, FORMAT, NEWEST_VERSION)
            kernels = {name: DispatchDigest.from_json(k) for name, k in data["kernels"].items()}
            device, launches = Profile.from_json(data["device"]), typed(data["launches"], list)
            capture, definitions, command = None, {}, data["command"]
            if "captured" in data:
                part = data["captured"]
                files = {file: typed(sha256, str) for file, sha256 in part["files"].items()}
                winners = tuple(map(Winner.from_json, part["decisions"]))
                capture = CaptureDigest(typed(part["settings"], str), files, winners)
                definitions = {
                    d.digest: d for d in map(Definitions.from_json, part["sources"].values())
                }
                launches += part["launches"]
            uses = tuple(Use.from_json(item, definitions, device.sm) for item in launches)
            if orphans := {use.candidate.kernel for use in uses if not use.jit} - kernels.keys():
                raise ValueError(f"it does not say under which rules {min(orphans)} was chosen")
            return cls(
                workload=typed(data["workload"], str),
                device=device,
                uses=uses,
                kernels=kernels,
                capture=capture,
                on_device=typed(data["on_device"], bool),
                zeros=data["readback"] == "zeros",
                command=command and tuple(typed(word, str) for word in command),
                definition=typed(data["definition"], str, type(None)),
                folder=typed(data.get("folder", "."), str),
            )


def _order(use: Use) -> tuple[object, ...]:
    made = use.specialization
    apart = (made.key, made.definitions.digest) if made else (use.candidate.hash, "")
    return str(use.candidate), apart, use.target, bucket_order(use.bucket), use.specialized
