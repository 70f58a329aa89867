"""Writes a bundle. The bytes depend on the contents and on zstandard's version alone."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import zstandard

from kbundle.bundle.format import (
    HEADER,
    HEADER_SIZE,
    MAGIC,
    MAX_CHAIN,
    MAX_MODULE,
    MAX_PAGE,
    MAX_TOTAL,
    Capture,
    Key,
    Origin,
    Part,
    compression_dictionary,
    family_record,
    variant_record,
)
from kbundle.bundle.groups import Group, without_members
from kbundle.bundle.host_parts import MAX_HOST_PART, MAX_HOST_TOTAL, host_records, input_records
from kbundle.model.builds import Build
from kbundle.model.catalog import Family
from kbundle.model.code import Module, Variant
from kbundle.model.encoding import compact
from kbundle.model.errors import BundleError
from kbundle.model.tags import NEWEST_VERSION

_RECORDS_PER_PAGE = 64
_BYTES_PER_PAGE = 128 << 10
_SMALLEST_LEVEL, _FASTEST_LEVEL = 19, 1


@dataclass(frozen=True)
class Contents:
    name: str
    pruned: bool
    """Whether this is a shipped bundle, which is compressed hard. A build is compressed fast."""
    origin: Origin = field(default_factory=Origin)
    families: Sequence[Family] = ()
    variants: Sequence[Variant] = ()
    modules: Sequence[Module] = ()
    kinds: Sequence[str] = ()
    """A label for each module. Neighbours with one label are compressed against each other."""
    capture: Capture | None = None
    groups: Sequence[Group] = ()
    """Kernels that are stored in groups. They are not repeated in `families`."""
    builds: Sequence[Build] = ()

    @property
    def built(self) -> int:
        """How many candidates the build had."""
        grouped = sum(group.family.built * len(group.names) for group in self.groups)
        return grouped + sum(family.built for family in self.families)

    def __or__(self, other: "Contents") -> "Contents":
        """Merge two contents. The modules of `other` are numbered after this one's."""
        own, theirs, first = vars(self.origin), vars(other.origin), len(self.modules)
        moved = (replace(v, module=v.module + first) if first else v for v in other.variants)
        return replace(
            self,
            origin=Origin(**{name: {**own[name], **theirs[name]} for name in own}),
            families=[*self.families, *other.families],
            variants=[*self.variants, *moved],
            modules=[*self.modules, *other.modules],
            kinds=[*self.kinds, *other.kinds],
            capture=self.capture or other.capture,
            builds=[*self.builds, *other.builds],
            groups=[*self.groups, *other.groups],
        )


def write_bundle(file: BinaryIO, contents: Contents, threads: int = 1) -> int:
    """Write to a new, seekable file, and return the size."""
    level = _SMALLEST_LEVEL if contents.pruned else _FASTEST_LEVEL
    modules = contents.modules
    if (total := sum(len(module.image) for module in modules)) > MAX_TOTAL:
        raise _too_large("the modules have", total, MAX_TOTAL)
    bases = list(_bases(contents.kinds)) if contents.pruned else [None] * len(modules)

    def pack(module: Module, base: int | None) -> bytes:
        history = None if base is None else bytes(modules[base].image)
        return _compress(bytes(module.image), MAX_MODULE, level, history)

    def append(frame: bytes, size: int) -> Part:
        part = Part(file.tell(), len(frame), size, hashlib.sha256(frame).hexdigest())
        file.write(frame)
        return part

    file.write(bytes(HEADER_SIZE))
    records = list(_records(contents))
    with ThreadPoolExecutor(threads) as pool:
        for number, frame in enumerate(pool.map(pack, modules, bases)):
            module = modules[number]
            record = {
                "part": append(frame, len(module.image)),
                "base": bases[number],
                "cuda": module.cuda,
                "variables": [variable.to_json() for variable in module.variables],
            }
            records.append((["module", number], record))

    hosted = list(host_records(contents.builds))
    if (total := sum(len(record.data) for own in hosted for record in own)) > MAX_HOST_TOTAL:
        raise _too_large("the host code has", total, MAX_HOST_TOTAL)
    for own in hosted:
        first: Part | None = None
        for key, builds, data in own:
            # zstandard sizes its tables for the dictionary, so a small one harms a large part.
            base = first if len(data) <= 8 * len(own[0].data) else None
            frame = data and _compress(data, MAX_HOST_PART, level, base and own[0].data)
            part = append(frame, len(data)) if data else None
            records.append((key, {"part": part, "base": part and base, "builds": builds}))
            first = first or part

    records.sort(key=lambda record: record[0])
    pages = []
    for start, page in _pages(records):
        pages.append([start, append(_compress(page, MAX_PAGE, level), len(page))])

    root = compact({"name": contents.name, "pruned": contents.pruned, "pages": pages})
    frame = _compress(root, MAX_PAGE, level)
    header = HEADER.pack(MAGIC, NEWEST_VERSION, file.tell(), len(frame), len(root))
    file.write(frame)
    size = file.tell()
    file.seek(0)
    file.write(header + hashlib.sha256(header + frame).digest())
    return size


def _records(contents: Contents) -> Iterator[tuple[Key, Any]]:
    source_info = without_members(contents.origin.source_info, contents.groups)
    yield ["origin"], replace(contents.origin, source_info=source_info).to_json()
    for number, group in enumerate(contents.groups):
        yield ["group", group.table, number], group.to_json()
    yield from map(family_record, contents.families)
    yield from map(variant_record, contents.variants)
    yield from input_records(contents.builds)
    if contents.capture:
        yield ["capture"], contents.capture.to_json()
    variables = dict.fromkeys(v for module in contents.modules for v in module.variables)
    for number, variable in enumerate(variables):
        yield ["variable", variable.name, number], variable.to_json()


def _pages(records: list[tuple[Key, Any]]) -> Iterator[tuple[Key, bytes]]:
    """Split records into short pages, each after its first key. A large record has its own page."""
    pages: list[tuple[Key, list[bytes]]] = []
    room = 0
    for record in records:
        text = compact(record)
        if len(text) > room or len(pages[-1][1]) == _RECORDS_PER_PAGE:
            pages.append((record[0], []))
            room = _BYTES_PER_PAGE
        pages[-1][1].append(text)
        room -= len(text)
    return ((first, b"[%b]" % b",".join(texts)) for first, texts in pages)


def _bases(kinds: Sequence[str]) -> Iterator[int | None]:
    """Yield for each module the number of its compression dictionary, or None.

    That is the module before it. A chain that would pass MAX_CHAIN starts again from the first
    module of its kind.
    """
    first = 0
    for number, kind in enumerate(kinds):
        if number == 0 or kind != kinds[number - 1]:
            first = number
            yield None
        else:
            yield first if (number - first - 1) % (MAX_CHAIN - 1) == 0 else number - 1


def _too_large(subject: str, size: int, limit: int) -> BundleError:
    return BundleError(
        f"The bundle is too large: {subject} {size:,} bytes and the limit is {limit:,}.",
        "Spread the kernels over more source files or recipes.",
    )


def _compress(data: bytes, limit: int, level: int, base: bytes | None = None) -> bytes:
    if len(data) > limit:
        raise _too_large("one part has", len(data), limit)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=len(data), dict_size=len(base or b""), write_content_size=True
    )
    compressor = zstandard.ZstdCompressor(
        compression_params=parameters, dict_data=compression_dictionary(base)
    )
    return compressor.compress(data)
