"""Puts shipped bytes on disk, since FlashInfer, its compilers and the loader read them by path."""

from pathlib import Path

from kbundle.system.files import write_file


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def place(path: Path, data: bytes) -> None:
    """A file that is already right keeps its time, so that ninja builds nothing again."""
    if read(path) != data:
        write_file(path, data, durable=False)
