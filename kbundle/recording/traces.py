"""Traces: what one workload launched on one device, as sorted and diffable JSON."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from kbundle.model.builds import Build
from kbundle.model.candidates import bucket_order
from kbundle.model.catalog import Exemptions
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest, parse_record, reading_record, typed
from kbundle.model.errors import StaleError
from kbundle.model.records import Record, stored
from kbundle.model.rules import Rules
from kbundle.model.tags import NEWEST_VERSION
from kbundle.model.targets import fitting
from kbundle.model.uncaptured import Uncaptured
from kbundle.model.winners import Winner, applicable
from kbundle.recording import artifacts
from kbundle.recording.uses import Use
from kbundle.system.files import read_text, write_record

FORMAT = "kbundle-trace"


@dataclass(frozen=True)
class DispatchDigest(Record):
    """Digests of what decided one kernel's candidates, by which `prune` spots a stale trace."""

    rules: str
    winners: str
    exemptions: Exemptions = field(default_factory=Exemptions, metadata=stored("excused"))
    unusable: str = field(default="", metadata=stored("obstacles"))
    """A digest of what made candidates unusable, which an edit to the source may remove."""

    @classmethod
    def of(cls, rules: Rules, winners: Iterable[Winner], device: Profile) -> "DispatchDigest":
        """Digest only what dispatch reads on `device`, so tuning another GPU changes nothing."""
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


@dataclass(frozen=True)
class CaptureDigest(Record):
    """The settings, files and winners that decided what the JITs asked for in one replay."""

    settings: str
    """A digest of the recipe's keys and the tuned winners."""
    files: Mapping[str, str]
    """The SHA-256 of each file that the definitions came from."""
    winners: tuple[Winner, ...] = field(metadata=stored("decisions"))
    decides: bool = field(default=False, metadata=stored(sparse=True))
    """Whether `winners` includes every choice that a JIT would make by its own timer."""
    builds: tuple[Build, ...] = field(default=(), metadata=stored(sparse=True))
    """The host code that the JITs made. As read from a file, these may lack inputs and bytes."""
    never_launched: frozenset[str] = field(
        default=frozenset(), metadata=stored("idle", sparse=True)
    )
    """The digests of definitions that were compiled, and never used."""
    releases: Mapping[str, str] = field(default_factory=dict)
    """The release of each JIT that the workload used."""
    beside: str | None = field(default=None, metadata=stored("artifacts", sparse=True))
    """The name of the file that has the inputs and bytes of the builds."""
    uncaptured: frozenset[Uncaptured] | None = field(default=None, metadata=stored(sparse=True))
    """The kernels that production will compile itself. Older traces do not record them."""

    def whole_builds(self, path: Path) -> Sequence[Build]:
        """Return the builds with their inputs and bytes, given the `path` of the trace."""
        return artifacts.read_beside(path, self.beside, self.builds) if self.beside else self.builds


@dataclass(frozen=True)
class Trace(Record):
    workload: str
    device: Profile
    kernels: Mapping[str, DispatchDigest]
    on_device: bool
    readback: Literal["error", "zeros"]
    command: tuple[str, ...] | None
    """The command, if the workload came from the command line and not from the recipe."""
    definition: str | None
    """A digest of the workload's table, if it came from the recipe."""
    folder: str = field(default=".", metadata=stored(sparse=True))
    """The folder in which a `command` ran, relative to the recipe's."""
    flags: tuple[str, ...] = field(default=(), metadata=stored(sparse=True))
    """The `--gpus` and `--env` flags that a `command` was replayed with."""
    memory_gib: int | None = field(default=None, metadata=stored(sparse=True))
    """The `memory` that the recipe gave the device, if it gave any."""
    capture: CaptureDigest | None = field(default=None, metadata=stored("captured", sparse=True))
    uses: tuple[Use, ...] = field(default=(), metadata=stored(sparse=True))
    """The candidates that were asked for. The file has declared and captured `launches` apart."""

    @property
    def is_empty(self) -> bool:
        """Whether the workload launched nothing."""
        return not (self.uses or (self.capture and any(b.files for b in self.capture.builds)))

    @property
    def file_name(self) -> str:
        return f"{self.workload}.{self.device.id}.json"

    @property
    def label(self) -> str:
        return f"{self.workload} on {self.device.id}"

    def stale(self, path: Path, cause: str) -> StaleError:
        flags = ["--on-device"] if self.on_device else []
        words = ["kbundle", "replay", *flags, "--workload", self.workload]
        if self.command:
            readback = ["--readback", "zeros"] if self.readback == "zeros" else []
            words += [*readback, *self.flags, "--", *self.command]
        return StaleError(f"{path} {cause}.", f"Run `{shlex.join(words)}`.")

    def write(self, path: Path) -> None:
        capture, beside = self.capture, None
        if capture and capture.builds:
            beside = artifacts.write_beside(path, capture.builds)
            listed = tuple(replace(build, inputs={}) for build in capture.builds)
            capture = replace(capture, builds=listed, beside=beside)
        uses = sorted(self.uses, key=_order)
        fields = replace(self, uses=(), capture=capture).to_json()
        fields["launches"] = [use.to_json() for use in uses if not use.jit]
        if part := fields.get("captured"):
            definitions = (use.specialization.definitions for use in uses if use.specialization)
            part["launches"] = [use.to_json() for use in uses if use.jit]
            part["sources"] = {item.digest: item.to_json() for item in definitions}
        write_record(path, FORMAT, NEWEST_VERSION, fields)
        artifacts.remove_beside(path, but=beside)

    @classmethod
    def read(cls, path: Path, text: str | None = None) -> "Trace":
        """Read the trace at `path`, or from its `text` if the file has been read already."""
        with reading_record(path, "trace", "Remove it, or run `kbundle replay` to make it again."):
            data = parse_record(read_text(path) if text is None else text, FORMAT, NEWEST_VERSION)
            trace, part = cls.from_json(data), data.get("captured", {"sources": {}, "launches": []})
            sources = map(Definitions.from_json, part["sources"].values())
            definitions = {item.digest: item for item in sources}
            launches = typed(data["launches"], list) + part["launches"]
            uses = tuple(Use.from_json(item, definitions, trace.device.sm) for item in launches)
            if orphans := {u.candidate.kernel for u in uses if not u.jit} - trace.kernels.keys():
                raise ValueError(f"it does not say under which rules {min(orphans)} was chosen")
            if trace.capture and "host_code" in part:
                inside = artifacts.inside_version_3(part["host_code"])
                trace = replace(trace, capture=replace(trace.capture, builds=inside))
            return replace(trace, uses=uses)


def _order(use: Use) -> tuple[object, ...]:
    made = use.specialization
    apart = (made.key, made.definitions.digest) if made else (use.candidate.hash, "")
    return str(use.candidate), apart, use.target, bucket_order(use.bucket), use.specialized
