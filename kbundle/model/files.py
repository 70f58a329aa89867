"""Atomic writes, and the JSON conventions of the files that users keep."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from kbundle.model.errors import Error, RecordError


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes `path`'s place on success. A reader sees the old or the new, whole.

    `durable` also survives a power cut, at the price of a disk flush.
    """
    destination = Path(os.path.realpath(path))
    draft = destination.with_name(f".{destination.name}.{os.urandom(6).hex()}.tmp")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        fix = "free some space or fix the folder's permissions, then run this again"
        if isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError):
            fix = "a file is where a folder should be, or the reverse, so choose another path"
        raise Error(f"{path}: cannot write: {error.strerror}. Nothing was lost; {fix}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


def compact(value: object) -> bytes:
    """The one JSON spelling of `value`: what is hashed and what is stored in bundles."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    return hashlib.sha256(compact(value)).hexdigest()[:32]


def write_record(path: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Write a versioned, sorted, diffable JSON file."""
    document = {"format": kind, "version": version, **fields}
    write_file(path, json.dumps(document, indent=1, sort_keys=True).encode() + b"\n")


def read_text(path: Path) -> str:
    """Read text as editors and shells save it: UTF-8 or, with a byte-order mark, UTF-16."""
    data = path.read_bytes()
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


@contextmanager
def reading_record(place: object, kind: str, fix: str) -> Iterator[None]:
    """Turn whatever goes wrong while a JSON file is decoded into one clear error."""
    try:
        yield
    except OSError as error:
        raise RecordError(f"{place}: cannot read: {error.strerror}. {fix}") from None
    except KeyError as error:
        raise RecordError(f"{place}: not a valid {kind}: it lacks {error}. {fix}") from None
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise RecordError(f"{place}: not a valid {kind}: {error}. {fix}") from None


def parse_record(text: str, kind: str, version: int) -> dict[str, Any]:
    """Decode a versioned JSON document, inside `reading_record`."""
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f'its "format" is not "{kind}"')
    if typed(document["version"], int) > version:
        raise ValueError(
            f"it has format version {document['version']} and this kbundle reads up to "
            f"{version}, so upgrade kbundle to keep it"
        )
    return document


def typed(value: Any, *kinds: type) -> Any:
    """Pass a decoded JSON value through, if it has one of the expected types."""
    if type(value) not in kinds:
        raise TypeError(f"expected {' or '.join(k.__name__ for k in kinds)}, found {value!r:.60}")
    return value
