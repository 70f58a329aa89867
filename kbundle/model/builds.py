"""Builds: what a tool made, and the labelled inputs that it made it from. Nothing here runs one.

Every input has a label, so a miss can be compared with the nearest build and say what differs.
"""

import hashlib
import platform
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kbundle.model.code import StoredImage
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import listing
from kbundle.model.records import Record, stored

Inputs = Mapping[str, str]
"""By a label for people, a short value, or else "#" and a digest."""
_LONGEST_VALUE = 60
_WORDS = "shipped", "now"
DEVICE_KINDS = ("cubin", "fatbin", "ptx")
_FILE_KINDS = (*DEVICE_KINDS, "file", "library", "object", "program")
_INERT_KINDS = (*DEVICE_KINDS, "answer", "file", "log", "manifest")
"""kbundle runs none of these on the host. Every other kind of artifact needs consent."""
_CONFLICT = "two traces made different code from the same inputs, so neither was shipped"


@dataclass(frozen=True)
class Artifact(Record):
    """Something that a build made, such as a graph, a shared library or a cubin."""

    kind: str
    sha256: str
    size: int
    data: bytes | StoredImage = field(default=b"", repr=False, compare=False, metadata=stored(""))

    @classmethod
    def of(cls, kind: str, data: bytes) -> Self:
        return cls(kind, hashlib.sha256(data).hexdigest(), len(data), data)


@dataclass(frozen=True)
class Build(Record):
    """An adapter asks with one that has only inputs, and reports one that has the rest too."""

    is_sparse = True

    tool: str
    """Its row in the table of JITs."""
    name: str
    """For people. A miss is compared with the builds that have its name."""
    key: str = ""
    """A digest that covers the inputs. It is empty if they are not known."""
    inputs: Inputs = field(default_factory=dict, repr=False)
    environment: Inputs = field(default_factory=dict)
    """What the artifacts need of the machine that loads them, out of `this_machine`."""
    device: Profile | None = None
    """The card that it was made on. None if its inputs or its kernel's cubin say where it runs."""
    guards: str = ""
    """A digest of which calls it serves, if the key alone does not say."""
    variant: str = ""
    """Tells apart those of one key that serve the same calls, as when made for other sizes."""
    code: str = ""
    """A digest of the code that was generated. Builds that are otherwise alike must agree on it."""
    artifacts: tuple[Artifact, ...] = ()
    cause: str = ""
    """Why it has no artifacts. It completes "NAME is traced, since ..."."""
    kernels: int = 0
    """How many kernels its artifacts hold, if they are shipped whole."""
    launched: frozenset[str] | None = None
    """The symbols of those that the workloads launched. Only a dry run can tell."""

    @classmethod
    def of(cls, tool: str, name: str, inputs: Mapping[str, object], *needs: str) -> Self:
        """`needs` names the facts of this machine that the artifacts will depend on."""
        labelled, machine = labels(inputs), this_machine()
        return cls(tool, name, digest([tool, labelled]), labelled, {n: machine[n] for n in needs})

    def giving(self, code: str, /, **artifacts: bytes) -> Self:
        """With its artifacts, each under its kind."""
        made = tuple(Artifact.of(kind, data) for kind, data in artifacts.items())
        return replace(self, code=code, artifacts=made)

    def failing(self, cause: str) -> Self:
        return replace(self, artifacts=(), cause=cause)

    def read(self, kind: str) -> bytes:
        return next(bytes(item.data) for item in self.artifacts if item.kind == kind)

    @property
    def files(self) -> list[Artifact]:
        """The artifacts that a program is given whole, as files, on whichever card."""
        return [item for item in self.artifacts if item.kind in _FILE_KINDS and not self.device]

    @property
    def needs_consent(self) -> bool:
        """Whether any of its artifacts is code for the host."""
        return any(item.kind not in _INERT_KINDS for item in self.artifacts)

    @property
    def identity(self) -> tuple[str, ...]:
        card = self.device and f"{self.device.name} ({self.device.sm_count} SMs)"
        return self.tool, self.key or self.name, card or "", self.guards, self.variant

    @property
    def facts(self) -> Inputs:
        """All that two builds are compared by."""
        return {**self.inputs, **self.environment, "the card": self.identity[2]}


def labels(inputs: Mapping[str, Any]) -> Inputs:
    """Spell each value by `str`, and keep only a digest of a long one."""
    texts = {label: str(value) for label, value in inputs.items()}
    return {
        label: text if len(text) <= _LONGEST_VALUE and text.isprintable() else hidden(text)
        for label, text in texts.items()
    }


def hidden(value: object) -> str:
    """An input that is compared and never shown, such as source code. `value` is any JSON."""
    return f"#{digest(value)}"


def this_machine() -> Inputs:
    return {"the processor": platform.machine(), "Python": "{}.{}".format(*sys.version_info)}


def differences(shipped: Inputs, now: Inputs, words: tuple[str, str] = _WORDS) -> list[str]:
    """Each label whose values differ, with both where they are short. Those come first."""
    found = []
    for label in sorted({*shipped, *now}):
        if (old := shipped.get(label, "absent")) != (new := now.get(label, "absent")):
            is_long = old.startswith("#") or new.startswith("#")
            values = "" if is_long else f" ({words[0]} {old or 'none'}, {words[1]} {new or 'none'})"
            found.append((is_long, f"{label} differs{values}"))
    return [text for _, text in sorted(found, key=lambda pair: pair[0])]


def from_nearest(shipped: Iterable[Inputs], now: Inputs, words: tuple[str, str] = _WORDS) -> str:
    """How `now` differs from the most similar of those. It is empty if it does not, or none is."""
    nearest = min(shipped, key=lambda inputs: len(inputs.items() ^ now.items()), default=now)
    return listing(differences(nearest, now, words), most=4)


def distinct(builds: Iterable[Build]) -> tuple[Build, ...]:
    """Each once, in order. Where two disagree on the code, the key is too weak, so neither stands.

    Two processes make other bytes of the same code, so the artifacts are not compared.
    """
    alike = defaultdict(list)
    for build in builds:
        alike[build.identity].append(build)
    chosen = []
    for _, (first, *others) in sorted(alike.items()):
        failed = next((build for build in (first, *others) if build.cause), None)
        is_agreed = all(other.code == first.code for other in others)
        if known := [build.launched for build in (first, *others) if build.launched is not None]:
            first = replace(first, launched=frozenset().union(*known))
        chosen.append(failed or (first if is_agreed else first.failing(_CONFLICT)))
    return tuple(chosen)
