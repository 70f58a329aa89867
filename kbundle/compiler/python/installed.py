"""Tracks the installed packages that sources import into a worker, since outcomes depend on them.

There is no telling which module a constant came from, so every imported module counts.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType

from kbundle.compiler.jobs import SpentWorkerError
from kbundle.compiler.sandbox import HERE, Sandbox
from kbundle.model.targets import Target

ROOT = "<python>/"
_VERSIONED = {"triton", "cuda", "kbundle", *sys.stdlib_module_names}
_ASK_NO_DEVICE = ("torch", "numpy")
_files: dict[str, tuple[str, object]] = {}
"""Each imported file's location and its status at import, by a name that no machine changes."""
_imported_for: set[Target] = set()


@contextmanager
def tracking(sandbox: Sandbox, target: Target) -> Iterator[None]:
    # A package cannot be imported twice, so it keeps its old text, and any answers that it got
    # from an earlier target's device.
    if _imported_for - {target} or any(_state(place) != then for place, then in _files.values()):
        raise SpentWorkerError
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            package, file = name.partition(".")[0], _file_of(sys.modules[name])
            if file and package not in _VERSIONED and (relative := _from_package(name, file)):
                _files[ROOT + relative] = file, _state(file)
                if package not in _ASK_NO_DEVICE and _uses_compiler(sys.modules[name]):
                    _imported_for.add(target)
        for name, (file, _) in _files.items():
            sandbox.note_outside(file, name, system=True)


def locate(path: str) -> str | None:
    """Find the file for a `<python>/` path as an import would, without importing anything."""
    top, _, rest = path.removeprefix(ROOT).partition("/")
    spec = _spec(top.partition(".")[0], tuple(sys.path))
    if spec and not rest:
        return spec.origin
    places = [os.path.join(f, rest) for f in (spec and spec.submodule_search_locations) or ()]
    return next(filter(os.path.exists, places), None)


@cache
def _spec(package: str, _search_path: object) -> ModuleSpec | None:
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(package, None) for finder in finders)), None)


def _file_of(module: object) -> str | None:
    # Not `getattr`, which makes a lazy module load.
    fields = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
    file = fields.get("__file__")
    return file if isinstance(file, str) and file[:1] == "/" and not file.startswith(HERE) else None


def _uses_compiler(module: ModuleType) -> bool:
    return not {"triton", "tl", "ct", "torch"}.isdisjoint(
        object.__getattribute__(module, "__dict__")
    )


def _from_package(name: str, file: str) -> str | None:
    """Return `a/b/c.py` for the module `a.b.c`, or None if the module's name is an alias."""
    depth = name.count(".") + 1 + os.path.basename(file).startswith("__init__.")
    parts = file.split("/")[-depth:]
    same = parts[0].partition(".")[0] == name.partition(".")[0]
    return "/".join(parts) if same and os.path.isfile(file) else None


def _state(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
