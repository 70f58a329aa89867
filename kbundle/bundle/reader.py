"""Reads kernels out of a bundle, lazily. A read returns the bytes that were written, or raises."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from kbundle.bundle.container import Container
from kbundle.bundle.format import (
    MAX_CHAIN,
    MAX_MODULE,
    MAX_TOTAL,
    Capture,
    Key,
    Origin,
    Part,
    family_from_record,
    variant_from_record,
)
from kbundle.bundle.groups import Group, with_members
from kbundle.bundle.host_parts import MAX_HOST_PART, MAX_HOST_TOTAL, HostPart
from kbundle.model.builds import Build, Inputs
from kbundle.model.captured import evidence_of
from kbundle.model.catalog import Family
from kbundle.model.code import Module, Variable, Variant
from kbundle.model.encoding import typed
from kbundle.model.records import decoded
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target

_VARIANT_TAGS = ("candidate", "specialization")
_SHORT_SPAN = 128
"""Spans up to this many ordinals are cached. A longer one is read only as far as a call needs."""


class Bundle:
    """A `Catalog` that reads from a bundle file, or from its bytes."""

    compiles = 0

    def __init__(self, source: bytes | str | os.PathLike[str], label: str | None = None) -> None:
        self.label = label or ("the bundle" if isinstance(source, bytes) else os.fspath(source))
        self._table = Container(source, self.label)
        self._families: dict[tuple[str, str], Family] = {}
        self._variants: dict[tuple[str, Target, int], Variant | None] = {}
        self._spans: dict[tuple[str, Target, range], tuple[int, ...]] = {}
        self._latest: tuple[Part, bytes] | None = None
        self.name = self._table.name
        self.pruned = self._table.pruned
        self.size = self._table.size

    @cached_property
    def origin(self) -> Origin:
        with self._table.decoding():
            origin = Origin.from_json(self._table.get(["origin"]))
            return replace(origin, source_info=with_members(origin.source_info, self.groups))

    @cached_property
    def groups(self) -> list[Group]:
        with self._table.decoding():
            records = self._table.scan(["group"])
            return [Group.read(typed(key[1], str), record) for key, record in records]

    @cached_property
    def capture(self) -> Capture | None:
        """What the bundle records about its captured kernels. None if it has no such record."""
        with self._table.decoding():
            record = self._table.get(["capture"])
            return None if record is None else Capture.from_json(record)

    @cached_property
    def lacks_evidence(self) -> bool:
        """Whether the captured Triton kernels lack the digests that show their code to be right.

        Only the first captured kernel is read, since one release of kbundle compiled them all. The
        format version cannot tell: bundles of version 2 exist with and without the digests.
        """
        first = next(self.variants(tags=["specialization"]), None)
        made = first and first.specialization
        return bool(first and made and made.jit == "triton" and not evidence_of(first))

    def kernels(self, tag: str = "kernel") -> list[str]:
        """Return the names of the declared kernels, or of the kernels with another tag."""
        return sorted([*self.ungrouped(tag), *(self._members if tag == "kernel" else ())])

    def ungrouped(self, tag: str = "kernel") -> list[str]:
        """Return the names of the kernels that have their own record, and are in no group."""
        with self._table.decoding():
            return [typed(key[1], str) for key, _ in self._table.scan([tag])]

    def families(self) -> list[Family]:
        """Return the family of every kernel, declared or captured."""
        each = (self.family(n, tag) for tag in ("kernel", "captured") for n in self.kernels(tag))
        return list(filter(None, each))

    def family(self, kernel: str, tag: str = "kernel") -> Family | None:
        if (key := (tag, kernel)) not in self._families:
            with self._table.decoding():
                if (record := self._table.get([*key])) is not None:
                    self._families[key] = family_from_record([*key], record)
                elif tag == "kernel" and (group := self._members.get(kernel)):
                    self._families[key] = group.member(kernel)
                else:
                    return None
        return self._families[key]

    def ordinals(self, kernel: str, target: Target, span: range) -> Iterable[int]:
        if span.stop - span.start > _SHORT_SPAN:
            return self._scan(kernel, target, span)
        if (key := (kernel, target, span)) not in self._spans:
            self._spans[key] = tuple(self._scan(*key))
        return self._spans[key]

    def variant(self, kernel: str, target: Target, ordinal: int) -> Variant | None:
        if (name := (kernel, target, ordinal)) not in self._variants:
            with self._table.decoding():
                record = self._table.get(key := ["candidate", kernel, str(target), ordinal])
                self._variants.setdefault(
                    name, None if record is None else self._variant(key, record)
                )
        return self._variants[name]

    def compiled_for(self, wanted: Specialization, target: Target) -> Variant | None:
        key = ["specialization", wanted.kernel, str(target), wanted.definitions.digest, wanted.key]
        with self._table.decoding():
            record = self._table.get(key)
            return None if record is None else variant_from_record(key, record)

    def variants(self, *under: str, tags: Iterable[str] = _VARIANT_TAGS) -> Iterator[Variant]:
        """Yield variants. `under` narrows them by kernel, then target, then definitions' digest."""
        with self._table.decoding():
            for tag in tags:
                for key, record in self._table.scan([tag, *under]):
                    yield self._variant(key, record)

    def prefetch(self, kernel: str, target: Target, ordinals: list[int]) -> None:
        pass

    def refusal(self, kernel: str, target: Target, ordinal: int) -> str | None:
        return None

    def module(self, number: int) -> Module:
        with self._table.decoding():
            chain = [self._table.get(["module", number])]
            while (base := chain[-1]["base"]) is not None:
                if len(chain) == MAX_CHAIN:
                    raise self._table.damaged(f"module {number} depends on too many others")
                chain.append(self._table.get(["module", base]))
            image = None
            for link in reversed(chain):
                image = self._table.unpack(Part.from_json(link["part"]), MAX_MODULE, image)
            variables = tuple(map(Variable.from_json, chain[0]["variables"]))
            return Module(image or b"", typed(chain[0]["cuda"], int), variables)

    def parts(self) -> dict[int, Part]:
        """Return where each module is stored, and its size packed and unpacked."""
        with self._table.decoding():
            records = self._table.scan(["module"])
            return {typed(key[1], int): Part.from_json(record["part"]) for key, record in records}

    @cached_property
    def host_parts(self) -> list[HostPart]:
        with self._table.decoding():
            records = self._table.scan(["host"])
            found = [HostPart.read(key, record, self._host_bytes) for key, record in records]
        if (total := sum(each.part.size for each in found if each.part)) > MAX_HOST_TOTAL:
            raise self._table.damaged(
                f"its host code unpacks to {total:,} bytes and the limit is {MAX_HOST_TOTAL:,}"
            )
        return found

    @cached_property
    def builds(self) -> list[Build]:
        """The builds that have artifacts, or a cause for having none. Artifacts are read lazily."""
        return [build for each in self.host_parts for build in each.builds]

    def inputs(self, tool: str, name: str, *key: str) -> dict[str, Inputs]:
        """Return the inputs of each build or captured kernel that has this name, by its key."""
        with self._table.decoding():
            records = self._table.scan(["inputs", tool, name, *key])
            return {typed(place[3], str): decoded(Inputs, inputs) for place, inputs in records}

    def with_inputs(self, build: Build) -> Build:
        return replace(
            build, inputs=self.inputs(build.tool, build.name, build.key).get(build.key, {})
        )

    def variables(self, name: str) -> list[Variable]:
        with self._table.decoding():
            return [Variable.from_json(item) for _, item in self._table.scan(["variable", name])]

    def verify(self) -> None:
        """Check every byte of the file, and that every record can be used."""
        parts = self.parts()
        if (total := sum(part.size for part in parts.values())) > MAX_TOTAL:
            raise self._table.damaged(
                f"it unpacks to {total:,} bytes and the limit is {MAX_TOTAL:,}"
            )
        with self._table.decoding():
            hosted = (each.part for each in self.host_parts if each.part)
            self._table.check_layout([*parts.values(), *hosted])
            for _, record in self._table.scan(["variable"]):
                Variable.from_json(record)
        _ = self.origin, self.capture
        for tag in ("kernel", "captured"):
            for name in self.ungrouped(tag):
                self.family(name, tag)
        for number in parts:
            self.module(number)
        for build in self.builds:
            for artifact in self.with_inputs(build).artifacts:
                bytes(artifact.data)
        for variant in self.variants():
            if variant.module not in parts:
                raise self._table.damaged(f"the module of {variant.candidate} is missing")

    @cached_property
    def _members(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.names}

    def _host_bytes(self, part: Part, base: Part | None) -> bytes:
        """Unpack a host part. The latest is cached, since its artifacts are read in a row."""
        if not (latest := self._latest) or latest[0] != part:
            with self._table.decoding():
                history = base and self._table.unpack(base, MAX_HOST_PART)
                latest = part, self._table.unpack(part, MAX_HOST_PART, history or None)
            self._latest = latest
        return latest[1]

    def _scan(self, kernel: str, target: Target, span: range) -> Iterator[int]:
        under = ["candidate", kernel, str(target)]
        with self._table.decoding():
            for key, _ in self._table.scan(under, [*under, span.start]):
                if typed(key[3], int) >= span.stop:
                    return
                yield key[3]

    def _variant(self, key: Key, record: Any) -> Variant:
        family = self.family(key[1])
        return variant_from_record(key, record, family.rules if family else None)
