"""Atomic writes, and reading text as people save it."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from kbundle.model.errors import Error

MAX_INPUT = 256 << 20
"""Bytes in a recipe, source, trace, miss log or tuning file."""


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
        if error.errno == errno.ENOMEM:
            fix = "allow it more memory, then run this again"
        elif isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError):
            fix = "a file is where a folder should be, or the reverse, so choose another path"
        raise Error(f"{path}: cannot write: {error.strerror}. Nothing was lost; {fix}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(data)


def write_record(path: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Write a versioned, sorted, diffable JSON file."""
    document = {"format": kind, "version": version, **fields}
    write_file(path, json.dumps(document, indent=1, sort_keys=True).encode() + b"\n")


def read_bytes(path: Path) -> bytes:
    """Read an input whole, even from a pipe. One that is over the limit raises OSError."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        pieces = [file.read(size)] if size <= MAX_INPUT else []
        while size <= MAX_INPUT and (piece := file.read(1 << 16)):
            pieces.append(piece)
            size += len(piece)
    if size > MAX_INPUT:
        raise OSError(
            errno.EFBIG, f"it is over the limit of {MAX_INPUT >> 20} MiB. Split it up", str(path)
        )
    return b"".join(pieces)


def read_text(path: Path, errors: str = "strict") -> str:
    """Read text as editors and shells save it: UTF-8 or, with a byte-order mark, UTF-16."""
    data = read_bytes(path)
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)
