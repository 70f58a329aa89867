"""Seeded random file operations, of every kind and by several means, on a tree of folders.

    python -m tests.isolation.operations SEED FOLDER...

It prints how each one ended, and then what the tree holds, so that two runs can be compared.
"""

import ctypes
import json
import mmap
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

NAMES = ("a", "b", "model.pt", "two words", "comma,colon:", "é")


def plant(folder, choose, depth=2):
    for name in NAMES:
        kind, path = choose.random(), folder / name
        if kind < 0.4 and depth:
            path.mkdir()
            plant(path, choose, depth - 1)
        elif kind < 0.8:
            path.write_bytes(choose.randbytes(choose.randrange(1, 9000)))
        elif kind < 0.9:
            path.symlink_to(choose.choice(NAMES))


def _mapped(path, _):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] ^= 255


def _opened_to_read(path, _):
    with path.open("rb") as file:
        os.fchmod(file.fileno(), 0o700)
        os.utime(file.fileno(), (5, 6))


def _beside(path, _):
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.unlink(path.name, dir_fd=folder)
    finally:
        os.close(folder)


def _in_c(path, _):
    if ctypes.CDLL(None).truncate(bytes(path), ctypes.c_long(7)):
        raise OSError


def _in_a_child(script):
    def run(*paths):
        command = ["sh", "-c", script, "-", *paths]
        subprocess.run(command, check=True, capture_output=True, start_new_session=True)

    return run


def _database(path, _):
    connection = sqlite3.connect(f"{path}.db")
    connection.execute("create table times (made_up)")
    connection.close()


OPERATIONS = {
    "write": lambda path, _: path.write_bytes(bytes(100)),
    "append": lambda path, _: os.write(os.open(path, os.O_WRONLY | os.O_APPEND), b"more"),
    "truncate by opening to read": lambda path, _: os.close(os.open(path, os.O_TRUNC)),
    "truncate in C": _in_c,
    "map": _mapped,
    "remove": lambda path, _: path.unlink(),
    "remove by descriptor": _beside,
    "remove a tree": lambda path, _: shutil.rmtree(path),
    "make a folder": lambda path, _: path.mkdir(parents=True, exist_ok=True),
    "move": _in_a_child('mv -T "$1" "$2"'),
    "copy": shutil.copy2,
    "link": lambda path, other: path.symlink_to(other.name),
    "hard link": lambda path, other: (os.link(path, other), path.unlink()),
    "mode": lambda path, _: path.chmod(0o770),
    "by descriptor": _opened_to_read,
    "times": lambda path, _: os.utime(path, (1, 2), follow_symlinks=False),
    "owner": lambda path, _: os.chown(path, os.getuid() or 7, -1),
    "attribute": lambda path, _: os.setxattr(path, "user.note", b"made up"),
    "database": _database,
    "child": _in_a_child('echo zeros > "$1" && touch "$2"'),
}


def run(seed, *folders):
    choose, outcomes = random.Random(seed), []
    for _ in range(200):
        name = choose.choice(sorted(OPERATIONS))
        base = Path(choose.choice(folders))
        paths = [base.joinpath(*choose.choices(NAMES, k=choose.choice([1, 1, 2]))) for _ in "ab"]
        try:
            OPERATIONS[name](*paths)
            outcomes.append([name, "done"])
        except (OSError, ValueError, sqlite3.Error, subprocess.SubprocessError):
            outcomes.append([name, "failed"])
    held = {
        f"{number}/{path.relative_to(folder)}": _held(path)
        for number, folder in enumerate(folders)
        for path in Path(folder).rglob("*")
    }
    print("RESULT", json.dumps([outcomes, held]))


def _held(path):
    if path.is_symlink():
        return os.readlink(path)
    return [path.stat().st_mode, path.is_file() and sum(path.read_bytes())]


if __name__ == "__main__":
    run(*sys.argv[1:])
