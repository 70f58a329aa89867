"""Imports a user's source in a worker, and leaves no trace of it behind.

A worker outlives its jobs, and two snapshots may each have a `helpers.py`. So every job imports
afresh from the sandbox, where paths are the same on every machine.
"""

import importlib.machinery
import importlib.util
import linecache
import os
import posixpath
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.python import installed
from kbundle.compiler.python.imports import files_of, import_candidates, import_roots, names_module
from kbundle.compiler.sandbox import HERE, Sandbox
from kbundle.model.errors import suggestion
from kbundle.model.recipe import Program

_PACKAGE = "_kbundle_source"
_SWITCHES = re.compile(
    r"(EXPERIMENTAL_)?CUDA_TILE_|TRITON_|LLVM_|MLIR_|NVPTX_|PTXAS_|DISABLE_(PTXAS|LLVM|MMA)_"
)


class Rejected(Exception):
    """The kernel cannot be compiled as it is written. The message is for its author."""


def run_job(
    job: Job, sandbox: Sandbox, toolchain: Toolchain, work: Callable[[Any], Outcome]
) -> Outcome:
    """Import the job's source, and call `work` with the object that its entry names."""
    program, (entry,) = job.unit.program, job.entries
    _read_imports(program, sandbox)
    with installed.tracking(sandbox, job.unit.target), _importable(program, sandbox):
        try:
            module = _import(program, sandbox)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and error.name:
                sandbox.reads.update(files_of(error.name, import_roots(program)))
            # Not cached: installing a package may fix it, and that changes no key.
            message = _import_failure(program, error)
            return Outcome(toolchain, rejected={entry: message}, cacheable=False)
        try:
            return work(_find(module, program, entry))
        except Rejected as rejection:
            return Outcome(toolchain, rejected={entry: str(rejection)})
        finally:
            users = (m for name, m in list(sys.modules.items()) if _is_user_module(name, m))
            sandbox.note(vars(module).get("__file__") or "" for module in users)


def _read_imports(program: Program, sandbox: Sandbox) -> None:
    """Record as read every path that the source's imports would try, recursively.

    There is no telling which imports affect the code, so all of them count.
    """
    queue, seen = [program.source], set()
    if names_module(program.source):
        queue += files_of(program.source, import_roots(program))
    for path in queue:
        if (text := sandbox.read(path)) is not None and (
            real := os.path.realpath(sandbox.path(path))
        ) not in seen:
            seen.add(real)
            queue += import_candidates(program, path, text)


def set_environment(**settings: str) -> None:
    """Drop the variables that change a compiler's output, since no content key holds them."""
    for name in [name for name in os.environ if _SWITCHES.match(name)]:
        del os.environ[name]
    os.environ.update(settings)


@contextmanager
def _importable(program: Program, sandbox: Sandbox) -> Iterator[None]:
    path, environment = sys.path.copy(), os.environ.copy()
    folder, before = os.getcwd(), sys.modules.copy()
    sys.dont_write_bytecode = True
    sys.path[:0] = [sandbox.path(root).removesuffix("/.") for root in import_roots(program)]
    try:
        yield
    finally:
        os.chdir(folder)
        # Installed packages stay: importing one twice is slow, and often unsafe.
        for name in [
            n for n, m in sys.modules.items() if n not in before and _is_user_module(n, m)
        ]:
            del sys.modules[name]
        for place in [place for place in sys.path_importer_cache if f"{place}/".startswith(HERE)]:
            del sys.path_importer_cache[place]
        linecache.clearcache()
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)


def _is_user_module(name: str, module: object) -> bool:
    # Not `getattr`, which makes a lazy module load.
    fields = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
    spec = fields.get("__spec__")
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return name.partition(".")[0] == _PACKAGE or any(place.startswith(HERE) for place in places)


def _import(program: Program, sandbox: Sandbox) -> ModuleType:
    """Import the source inside a package, so that it shadows nothing and relative imports work."""

    def marker(folder: str) -> str:
        return posixpath.normpath(posixpath.join(folder, "__init__.py"))

    if sandbox.read(program.source) is None:
        return importlib.import_module(program.source)
    top, file = posixpath.split(program.source)
    parts = [posixpath.splitext(file)[0]]
    while posixpath.basename(top) not in ("", "..") and all(
        sandbox.read(marker(folder)) is not None for folder in (top, posixpath.dirname(top))
    ):
        top, name = posixpath.split(top)
        parts.insert(0, name)
    name = _PACKAGE
    for depth, part in enumerate(parts):
        folder = posixpath.join(top, *parts[:depth])
        if sandbox.read(marker(folder)) is not None:
            _execute(name, sandbox.path(marker(folder)))
        else:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [sandbox.path(folder)]
        name += "" if part == "__init__" else "." + part.replace(".", "_")
    return _execute(name, sandbox.path(program.source))


def _execute(name: str, path: str) -> ModuleType:
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _import_failure(program: Program, error: BaseException) -> str:
    own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.startswith(HERE)]
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else program.source
    fix = 'kbundle imports this file: put what needs a GPU under `if __name__ == "__main__":`.'
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        place, cause, fix = f"{error.filename}:{error.lineno}", error.msg, ""
    elif isinstance(error, ImportError):
        fix = "Install it. If it is your own, add the folder that it is imported from to `include`."
    return f"{place}: {cause}\n{fix}"


def _find(module: ModuleType, program: Program, entry: str) -> Any:
    found: Any = module
    for name in entry.split("."):
        if not hasattr(found, name):
            known = [other for other in dir(found) if not other.startswith("__")]
            raise Rejected(f"{program.source} has no {entry!r}. {suggestion(name, known)}")
        found = getattr(found, name)
    return found
