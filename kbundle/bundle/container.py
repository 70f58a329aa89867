"""Reads a bundle as a sorted table of records. No byte is used before its SHA-256 is checked.

Opening reads the header and the root. A look-up reads one page, however many records there are.
"""

import bisect
import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import zstandard

from kbundle.bundle.format import (
    HEADER,
    HEADER_SIZE,
    MAGIC,
    MAX_PAGE,
    Key,
    Part,
    compression_dictionary,
)
from kbundle.model.encoding import typed
from kbundle.model.errors import (
    BundleDamagedError,
    BundleError,
    BundleVersionError,
    NotABundleError,
    RecipeError,
)
from kbundle.model.tags import NEWEST_VERSION

_CACHED_BYTES = 16 << 20
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, RecipeError)


class Container:
    def __init__(self, source: bytes | str | os.PathLike[str], label: str) -> None:
        self.label = label
        self._read: Callable[[int, int], bytes]
        if isinstance(source, bytes):
            self.size = len(source)
            self._read = lambda count, offset: source[offset : offset + count]
        else:
            self._open(source)
        self._cache: dict[int, tuple[list[Key], list[Any]]] = {}
        self._cached_bytes = 0
        with self.decoding():
            root = json.loads(self._unpack_root())
            self.name: str = typed(root["name"], str)
            self.pruned: bool = typed(root["pruned"], bool)
            self._pages: list[Any] = typed(root["pages"], list)

    def get(self, key: Key) -> Any:
        """Return the record under `key`, or None. Call this and `scan` inside `decoding`."""
        if (number := self._page_of(key)) < 0:
            return None
        keys, values = self._page(number)
        index = bisect.bisect_left(keys, key)
        return values[index] if index < len(keys) and keys[index] == key else None

    def scan(self, under: Key, start: Key | None = None) -> Iterator[tuple[Key, Any]]:
        """Yield the records whose keys begin with `under`, in order, from `start` on."""
        start = start or under
        for number in range(max(self._page_of(start), 0), len(self._pages)):
            keys, values = self._page(number)
            for index in range(bisect.bisect_left(keys, start), len(keys)):
                if keys[index][: len(under)] != under:
                    return
                yield keys[index], values[index]

    def unpack(self, part: Part, limit: int, base: bytes | None = None) -> bytes:
        frame = self._frame(part.offset, part.stored, limit)
        if hashlib.sha256(frame).hexdigest() != part.sha256:
            raise self.damaged(f"the {part.stored} bytes at {part.offset} fail their checksum")
        return self._decompress(frame, part.size, limit, base)

    def check_layout(self, parts: list[Part]) -> None:
        """Check that the keys ascend, and that no byte lies outside the pages and `parts`."""
        previous: Key = []
        for number, (first, _) in enumerate(self._pages):
            keys, _ = self._page(number)
            if keys[0] != first or any(
                a >= b for a, b in zip([previous, *keys], keys, strict=False)
            ):
                raise self.damaged("its records are out of order")
            previous = keys[-1]
        position = HEADER_SIZE
        for part in sorted(parts + [Part.from_json(page) for _, page in self._pages]):
            position = position + part.stored if part.offset == position else -1
        if position != self._root_offset:
            raise self.damaged("it has bytes that belong to no part, or to two")

    def damaged(self, cause: str) -> BundleDamagedError:
        return BundleDamagedError(
            f"{self.label} is damaged: {cause}.",
            "Copy it again, or rebuild it with `kbundle ship`.",
        )

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Raise BundleDamagedError for a record that passes its checksum and cannot be decoded."""
        try:
            yield
        except _MALFORMED as error:
            raise self.damaged(f"its index is malformed ({error!r:.200})") from None
        except OSError as error:
            raise BundleError(
                f"{self.label}: cannot read: {error.strerror}.",
                "Check that the path names a bundle file, on a disk that can be read.",
            ) from None

    def _open(self, path: str | os.PathLike[str]) -> None:
        # An open descriptor still reads the old file after a redeployment replaces it. `pread`
        # keeps no position, so threads and forked processes can share the descriptor.
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise BundleError(
                f"{self.label}: cannot open: {error.strerror}.",
                "Check the path, or make the bundle with `kbundle ship`.",
            ) from None
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.size = os.fstat(descriptor).st_size
        self._read = lambda count, offset: os.pread(descriptor, count, offset)

    def _unpack_root(self) -> bytes:
        head = self._read(HEADER_SIZE, 0)
        if not head or not MAGIC.startswith(head[: len(MAGIC)]):
            pointer = head.startswith(b"version https://git-lfs")
            fix = "It is a Git LFS pointer: run `git lfs pull`." if pointer else "Check the path."
            raise NotABundleError(f"{self.label} is not a kbundle file.", fix)
        if len(head) < HEADER_SIZE:
            raise self.damaged("it is truncated inside its header")
        _, version, self._root_offset, stored, size = HEADER.unpack_from(head)
        if version > NEWEST_VERSION:
            raise BundleVersionError(
                f"{self.label} has format version {version}, and this kbundle reads up to "
                f"{NEWEST_VERSION}.",
                "Upgrade kbundle.",
            )
        if (expected := self._root_offset + stored) != self.size:
            cut = "it is truncated: " if self.size < expected else ""
            raise self.damaged(f"{cut}it has {self.size} bytes and its header says {expected}")
        frame = self._frame(self._root_offset, stored, MAX_PAGE)
        if hashlib.sha256(head[: HEADER.size] + frame).digest() != head[HEADER.size :]:
            raise self.damaged("its header fails its checksum")
        return self._decompress(frame, size, MAX_PAGE, None)

    def _frame(self, offset: int, stored: int, limit: int) -> bytes:
        if not (0 <= stored <= 2 * limit and HEADER_SIZE <= offset <= self.size - stored):
            raise self.damaged("a part lies outside the file")
        return self._read(stored, offset)

    def _decompress(self, frame: bytes, size: int, limit: int, base: bytes | None) -> bytes:
        if size > limit:
            raise self.damaged(f"a part unpacks to {size:,} bytes and the limit is {limit:,}")
        try:
            if not 0 < zstandard.frame_content_size(frame) == size:
                raise self.damaged("a part does not have the size that the index gives")
            return zstandard.ZstdDecompressor(dict_data=compression_dictionary(base)).decompress(
                frame
            )
        except zstandard.ZstdError as error:
            raise self.damaged(f"a part does not unpack ({error})") from None

    def _page_of(self, key: Key) -> int:
        return bisect.bisect_right(self._pages, key, key=lambda page: page[0]) - 1

    def _page(self, number: int) -> tuple[list[Key], list[Any]]:
        if (page := self._cache.get(number)) is None:
            part = Part.from_json(self._pages[number][1])
            self._cached_bytes += part.size
            if self._cached_bytes > _CACHED_BYTES:
                self._cache, self._cached_bytes = {}, part.size
            records = json.loads(self.unpack(part, MAX_PAGE))
            page = [typed(key, list) for key, _ in records], [value for _, value in records]
            self._cache[number] = page
        return page
