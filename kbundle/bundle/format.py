"""The pieces of the format that the writer and the reader share."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zstandard

from kbundle.model.candidates import Candidate, bucket_from_json, bucket_order
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.code import Function, Variant
from kbundle.model.encoding import typed
from kbundle.model.rules import Rules
from kbundle.model.source_info import SourceInfo
from kbundle.model.targets import Target
from kbundle.model.winners import Winner

MAGIC = b"\x89KBUNDLE"
VERSION = 2
"""A bundle that needs nothing of it is still written as version 1."""
HEADER = struct.Struct("<8sIQII")
"""Magic, version, and the root's offset, stored size and unpacked size. A SHA-256 follows."""
HEADER_SIZE = HEADER.size + hashlib.sha256().digest_size

MAX_MODULE = 256 << 20
MAX_PAGE = 16 << 20
MAX_TOTAL = 16 << 30
"""Of all modules together, unpacked."""
MAX_CHAIN = 8
"""The most parts that are unpacked to read one module."""

Key = list[Any]


class Part(NamedTuple):
    """One zstandard frame in the file."""

    offset: int
    stored: int
    size: int
    sha256: str

    @classmethod
    def from_json(cls, data: Any) -> "Part":
        offset, stored, size, sha256 = data
        return cls(typed(offset, int), typed(stored, int), typed(size, int), typed(sha256, str))


def compression_dictionary(base: bytes | None) -> zstandard.ZstdCompressionDict | None:
    """A similar module, as the history that a frame may copy from."""
    if base is None:
        return None
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


@dataclass(frozen=True)
class Origin:
    """What a bundle was made from."""

    toolchain: Mapping[str, str]
    source_info: Mapping[str, SourceInfo] = field(default_factory=dict)
    """By kernel table, so that a recipe can be completed again without its sources."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """Digests that tell whether the recipe or a source has changed since."""

    def to_json(self) -> dict[str, Any]:
        by_table = {name: info.to_json() for name, info in self.source_info.items()}
        return {"toolchain": self.toolchain, "surveys": by_table, "inputs": self.inputs}

    @classmethod
    def from_json(cls, data: Any) -> "Origin":
        return cls(
            {name: typed(version, str) for name, version in data["toolchain"].items()},
            {name: SourceInfo.from_json(info) for name, info in data["surveys"].items()},
            typed(data["inputs"], dict),
        )


def family_to_json(family: Family) -> dict[str, Any]:
    recorded = None
    if family.recorded is not None:
        recorded = sorted(family.recorded, key=lambda item: (item[0], bucket_order(item[1])))
    return {
        "rules": family.rules.to_json(),
        "winners": [winner.to_json() for winner in family.winners],
        "recorded": recorded,
        "excused": family.exemptions.to_json(),
        "built": family.built,
    }


def family_from_json(name: str, data: Any) -> Family:
    recorded = None
    if data["recorded"] is not None:
        recorded = frozenset((typed(n, int), bucket_from_json(b)) for n, b in data["recorded"])
    rules = Rules.from_json(name, data["rules"])
    winners = tuple(map(Winner.from_json, data["winners"]))
    for winner in winners:
        if not 0 <= winner.ordinal < rules.space.size or len(winner.bucket) != len(rules.tune_by):
            raise ValueError(f"a winner of {name} does not fit its rules")
    return Family(
        rules=rules,
        winners=winners,
        recorded=recorded,
        exemptions=Exemptions.from_json(data["excused"]),
        built=typed(data["built"], int),
    )


def variant_from_json(candidate: Candidate, ordinal: int, target: str, data: Any) -> Variant:
    return Variant(
        candidate=candidate,
        ordinal=ordinal,
        target=Target.parse(target),
        function=Function.from_json(data["function"]),
        module=typed(data["module"], int),
        kept_by=tuple(typed(reason, str) for reason in data["kept_by"]),
    )
