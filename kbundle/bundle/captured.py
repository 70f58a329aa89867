"""Reads a bundle's captured kernels, lazily."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from kbundle.bundle.container import Container
from kbundle.bundle.format import Key, variant_from_json
from kbundle.model.captured import CapturedKernel, CapturedVariant, CaptureSettings
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target


class CapturedPart:
    def __init__(self, table: Container) -> None:
        self._table = table
        self._kernels: dict[str, CapturedKernel | None] = {}

    @cached_property
    def settings(self) -> CaptureSettings | None:
        """None if the recipe captured nothing."""
        with self._table.decoding():
            record = self._table.get(["capture"])
            return None if record is None else CaptureSettings.from_json(record)

    @cached_property
    def targets(self) -> list[Target]:
        with self._table.decoding():
            record = self._table.get(["capture"])
            return [Target.parse(target) for target in record["targets"]] if record else []

    @cached_property
    def devices(self) -> list[Profile]:
        """Those that the workloads were replayed for. Empty if the bundle does not say."""
        with self._table.decoding():
            record = self._table.get(["capture"]) or {}
            return [Profile.from_json(device) for device in record.get("devices", ())]

    def kernels(self) -> list[CapturedKernel]:
        with self._table.decoding():
            records = self._table.scan(["captured"])
            return [CapturedKernel.from_json(typed(key[1], str), item) for key, item in records]

    def kernel(self, name: str) -> CapturedKernel | None:
        if name not in self._kernels:
            with self._table.decoding():
                record = self._table.get(["captured", name])
                self._kernels[name] = record and CapturedKernel.from_json(name, record)
        return self._kernels[name]

    def variant(
        self, specialization: Specialization, source: str, target: Target
    ) -> CapturedVariant | None:
        key = ["specialization", specialization.kernel, str(target), source, specialization.key]
        with self._table.decoding():
            record = self._table.get(key)
            return None if record is None else _variant(key, record)

    def variants(self, *under: str | Target) -> Iterator[CapturedVariant]:
        """All, or those of a kernel, or of that for a target, or of that from a source."""
        with self._table.decoding():
            for key, record in self._table.scan(["specialization", *map(str, under)]):
                yield _variant(key, record)


def _variant(key: Key, record: Any) -> CapturedVariant:
    _, _, target, source, _ = key
    specialization = Specialization.from_json(record)
    ordinal = typed(record["ordinal"], int)
    variant = variant_from_json(specialization.candidate, ordinal, target, record)
    return CapturedVariant(variant, specialization, source, typed(record["metadata"], dict))
