"""Defines a compiler's jobs and their outcomes. A job is self-contained, so it runs anywhere."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import zstandard

from kbundle.compiler.source_files import Snapshot
from kbundle.model.builds import Artifact
from kbundle.model.candidates import Value
from kbundle.model.code import Function, Module, Variable
from kbundle.model.encoding import compact, digest
from kbundle.model.recipe import KernelSpec, KernelTable, Program
from kbundle.model.records import Record, encoded
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target

Toolchain = Mapping[str, str]
"""The version of each tool, by name."""


@dataclass(frozen=True, eq=False)
class Unit:
    """A translation unit: all that the candidates of one module have in common."""

    program: Program
    """The program that the candidates share, with an empty `entry`."""
    constants: Mapping[str, Value]
    """The parameters that `entry` does not name: macros, or a Python kernel's constants."""
    target: Target

    @classmethod
    def of(
        cls, kernel: KernelSpec | KernelTable, params: Mapping[str, Value], target: Target
    ) -> tuple["Unit", str]:
        """Return a candidate's unit, and its entry in that unit."""
        bound, constants = kernel.language.bind(kernel.program, params)
        return cls(replace(bound, entry=""), constants, target), bound.entry

    @cached_property
    def key(self) -> str:
        return digest([vars(self.program), self.constants, str(self.target)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unit) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@dataclass(frozen=True)
class Translation(Record):
    """The front end's output for a unit. Any of its kernels can be assembled from this alone."""

    ptx: str
    symbols: Mapping[str, str]
    """The symbol of each entry."""
    signatures: Mapping[str, str]
    """For each entry that can be assembled, a symbol that spells its parameter types."""
    annotated: Sequence[str]
    """The names that the source may be declaring as device variables."""

    def covers(self, entries: Iterable[str]) -> bool:
        return self.signatures.keys() >= set(entries)


@dataclass(frozen=True)
class Job:
    unit: Unit
    entries: tuple[str, ...]
    snapshot: Snapshot = field(default_factory=Snapshot)
    """The files to compile from. The runner fills this in as it sends the job."""
    symbols: tuple[str, ...] | None = None
    """The entries' symbols. If they are given, the module must hold no other kernel."""
    describe: bool = False
    """Answer with a `SourceInfo` for the one entry, which may be a pattern, and compile nothing."""
    translate: bool = False
    """Answer with a `Translation` of the whole unit, or with nothing if it does not compile."""
    translated: "Outcome | None" = None
    """The outcome of a `translate` job, to start from in place of the source."""

    @property
    def name(self) -> str:
        """A digest that distinguishes this job from the other jobs of its unit."""
        mode = self.describe, self.translate, self.translated is not None
        return digest([self.entries, self.symbols, mode])


@dataclass(frozen=True)
class Outcome(Record):
    """The result of a job. Each of the job's entries is either in `functions` or in `rejected`."""

    toolchain: Toolchain
    """The tools that this outcome depends on."""
    module: Module | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)
    rejected: Mapping[str, str] = field(default_factory=dict)
    source_info: SourceInfo | None = None
    note: str = ""
    """Something that the build's report should say of this source."""
    reads: tuple[str, ...] = ()
    """The paths of the project that the compiler tried, whether or not anything was there."""
    system_reads: tuple[str, ...] = ()
    """The tried paths of installed software. One may start with a label that `locate` resolves."""
    seen_outside: Mapping[str, str] = field(default_factory=dict)
    """The fingerprint of each path that the worker looked up outside the snapshot."""
    cacheable: bool = True
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """The compiler's JSON metadata for the job's one kernel, with nothing specific to a machine."""
    front_end: str = ""
    """A digest of the front end's output for the kernel, if the back end gives one."""
    asked: Mapping[str, int] = field(default_factory=dict)
    """The attributes of the device that the kernel read as it compiled, with the answers."""
    translation: Translation | None = None
    artifacts: tuple[Artifact, ...] = ()
    """The code for the host that the compiler made together with the module."""
    seconds: float | None = field(default=None, compare=False)
    """How long a captured kernel took to compile, less its JIT's imports."""

    def after(self, earlier: "Outcome") -> "Outcome":
        """Return this outcome with the dependencies of the `earlier` one that it was made from."""
        return replace(
            self,
            toolchain={**earlier.toolchain, **self.toolchain},
            note=earlier.note,
            reads=earlier.reads,
            system_reads=earlier.system_reads,
            cacheable=self.cacheable and earlier.cacheable,
        )

    def to_bytes(self) -> bytes:
        module, rest = self.module, replace(self, module=None, seen_outside={})
        head = compact(encoded([rest, module and [module.cuda, module.variables]]))
        parts = *(item.data for item in self.artifacts), module.image if module else b""
        return zstandard.compress(b"".join([head, b"\n", *map(bytes, parts)]))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Outcome":
        parts = io.BytesIO(zstandard.decompress(data))
        fields, about = json.loads(parts.readline())
        outcome = cls.from_json(fields)
        artifacts = tuple(replace(item, data=parts.read(item.size)) for item in outcome.artifacts)
        module = about and Module(parts.read(), about[0], tuple(map(Variable.from_json, about[1])))
        return replace(outcome, module=module, artifacts=artifacts)


class CrashError(Exception):
    """The compiler died or failed for a reason other than an error in the code."""


class SpentWorkerError(Exception):
    """The job needs a new worker, since state that earlier jobs left would affect its outcome."""
