"""Puts shipped bytes on disk, since FlashInfer, its compilers and the loader read them by path."""

from pathlib import Path

from kbundle.system.files import write_file


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def place(path: Path, data: bytes) -> None:
    """Write a file unless it has this content, so that its time makes ninja rebuild nothing."""
    if read(path) != data:
        write_file(path, data, durable=False)
