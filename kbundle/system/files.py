"""Writes files atomically, and reads input files in the encodings that editors use."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from kbundle.model.errors import Error

MAX_INPUT = 256 << 20
"""The most bytes that a recipe, source, trace, miss log or tuning file may have."""


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` atomically if the block succeeds.

    With `durable`, the data is flushed to disk first, so a power cut cannot leave a partial file.
    """
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise Error(f"{path} is a device or a pipe, so it is left alone.", "Name an ordinary file.")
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
        fix = "Free some space or fix the folder's permissions, then run this again"
        if error.errno == errno.ENOMEM:
            fix = "Allow kbundle more memory, then run this again"
        elif isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError):
            fix = "Choose another path, since a file is where a folder should be, or the reverse"
        cause = f"{path}: cannot write: {error.strerror}. Nothing was lost."
        raise Error(cause, f"{fix}.") from error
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
    """Read a whole input, even from a pipe. Raises OSError if it is larger than `MAX_INPUT`."""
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


def read_fix(error: OSError) -> str:
    """Return the fix for an input file that `read_bytes` or `read_text` could not read."""
    if error.errno == errno.EFBIG:
        return "Then name the smaller files in its place."
    if isinstance(error, PermissionError):
        return "Give this user permission to read it."
    return "Check that the path leads to a readable file, and run this again."


def read_text(path: Path, errors: str = "strict") -> str:
    """Read text as editors and shells save it: UTF-8 or, with a byte-order mark, UTF-16."""
    data = read_bytes(path)
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)
