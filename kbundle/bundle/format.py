"""The pieces of the format that the writer and the reader share."""

import hashlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zstandard

from kbundle.model.candidates import Bucket, bucket_order
from kbundle.model.captured import CaptureSettings
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.code import Function, Variant
from kbundle.model.definitions import Definitions
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.records import Record, decoded, stored
from kbundle.model.rules import Rules
from kbundle.model.source_info import SourceInfo
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target
from kbundle.model.uncaptured import Uncaptured
from kbundle.model.winners import Winner

MAGIC = b"\x89KBUNDLE"
HEADER = struct.Struct("<8sIQII")
"""Magic, version, and the root's offset, stored size and unpacked size. A SHA-256 follows."""
HEADER_SIZE = HEADER.size + hashlib.sha256().digest_size

MAX_MODULE = 256 << 20
MAX_PAGE = 16 << 20
MAX_TOTAL = 16 << 30
"""The limit for all modules together, unpacked."""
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
    """Make a similar module into a zstandard dictionary, which a frame may copy bytes from."""
    if base is None:
        return None
    return zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


@dataclass(frozen=True)
class Origin(Record):
    """What a bundle was made from."""

    toolchain: Mapping[str, str] = field(default_factory=dict)
    source_info: Mapping[str, SourceInfo] = field(default_factory=dict, metadata=stored("surveys"))
    """What each kernel table's sources declare, so that a recipe can be read without them."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """Digests that tell whether the recipe or a source has changed since."""


@dataclass(frozen=True)
class Capture(CaptureSettings):
    """What a bundle says of all its captured kernels."""

    targets: frozenset[Target] = frozenset()
    devices: frozenset[Profile] = frozenset()
    """The cards that the workloads were replayed for. Empty if the bundle does not say."""
    aliases: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    """Finds a kernel whose module was renamed. A key is a digest of definitions without their
    module names, and its value has the module names of each shipped kernel with that digest."""
    decided: str | None = None
    """A digest of the decisions, or empty if there are none. None if no trace recorded them."""
    never_launched: frozenset[str] = field(
        default=frozenset(), metadata=stored("idle", sparse=True)
    )
    """The digests of definitions that the workloads had compiled, and never used."""
    releases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each JIT that the workloads used, the releases that they were replayed with."""
    uncaptured: frozenset[Uncaptured] | None = field(default=None, metadata=stored(sparse=True))
    """The kernels that the replays left to their JITs. None if the traces did not record them."""


def family_record(family: Family) -> tuple[Key, dict[str, Any]]:
    winners, exempt = [winner.to_json() for winner in family.winners], family.exemptions.to_json()
    if family.captured:
        record = {"built": family.built, "decisions": winners, "unusable": exempt}
        return ["captured", family.rules.name], record
    recorded = None
    if family.recorded is not None:
        recorded = sorted(family.recorded, key=lambda item: (item[0], bucket_order(item[1])))
    record = {"built": family.built, "winners": winners, "excused": exempt, "recorded": recorded}
    return ["kernel", family.rules.name], {**record, "rules": family.rules.to_json()}


def family_from_record(key: Key, data: Any) -> Family:
    name, built, recorded = typed(key[1], str), typed(data["built"], int), None
    if key[0] == "captured":
        winners = tuple(map(Winner.from_json, data["decisions"]))
        unusable = Exemptions.from_json(data["unusable"])
        return Family(Rules(name, ()), winners, None, unusable, built, captured=True)
    if data["recorded"] is not None:
        recorded = frozenset((typed(n, int), decoded(Bucket, b)) for n, b in data["recorded"])
    rules = Rules.read(name, data["rules"])
    winners = tuple(Winner.from_json(item, rules) for item in data["winners"])
    return Family(rules, winners, recorded, Exemptions.from_json(data["excused"]), built)


def variant_record(variant: Variant) -> tuple[Key, dict[str, Any]]:
    place, function = [variant.candidate.kernel, str(variant.target)], variant.function.to_json()
    record = {"module": variant.module, "function": function, "kept_by": variant.kept_by}
    if (made := variant.specialization) is None:
        return ["candidate", *place, variant.ordinal], record
    record |= {"ordinal": variant.ordinal, "metadata": variant.metadata, **made.to_json()}
    record.pop("files", None)
    return ["specialization", *place, made.definitions.digest, made.key], record


def variant_from_record(key: Key, data: Any, rules: Rules | None = None) -> Variant:
    """Decode a variant. A declared candidate can only be decoded with its kernel's `rules`."""
    target, made, metadata = Target.parse(key[2]), None, None
    if key[0] == "specialization":
        made = Specialization.from_json(data, Definitions(typed(key[3], str)), target.sm)
        candidate, ordinal = made.candidate, typed(data["ordinal"], int)
        metadata = typed(data["metadata"], dict)
    elif rules and typed(key[3], int) in range(rules.space.size):
        candidate, ordinal = rules.candidate(key[3]), key[3]
    else:
        raise ValueError(f"no kernel declares {key}")
    code = Function.from_json(data["function"]), typed(data["module"], int)
    kept_by = decoded(tuple[str, ...], data["kept_by"])
    return Variant(candidate, ordinal, target, *code, kept_by, made, metadata)
