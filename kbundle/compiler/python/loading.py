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
from dataclasses import replace
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kbundle.compiler.jobs import Job, Outcome, Toolchain
from kbundle.compiler.python.imports import import_roots
from kbundle.compiler.sandbox import HERE, Sandbox
from kbundle.model.errors import listing, suggestion
from kbundle.model.recipe import Program

_PACKAGE = "_kbundle_source"
_TRUSTED = {"triton", "cuda", "numpy", *sys.stdlib_module_names}
"""The compilers, and packages from which a kernel takes only dtypes and constants."""
_SWITCHES = re.compile(
    r"(EXPERIMENTAL_)?CUDA_TILE_|TRITON_|LLVM_|MLIR_|NVPTX_|PTXAS_|DISABLE_(PTXAS|LLVM|MMA)_"
)


class Rejected(Exception):
    """The kernel cannot be compiled as it is written. The message is for its author."""


def run_job(
    job: Job, sandbox: Sandbox, toolchain: Toolchain, work: Callable[[Any], Outcome]
) -> Outcome:
    """Import the job's source, and hand what its entry names to `work`."""
    program, (entry,) = job.unit.program, job.entries
    # There is no telling which imports shaped the code, so every file counts as read.
    reads = tuple(job.snapshot.files)
    with _importable(program, sandbox):
        try:
            module = _import(program, sandbox)
        except (Exception, SystemExit) as error:
            # Not cached: installing a package may fix it, and that changes no key.
            message = _import_failure(program, error)
            return Outcome(toolchain, rejected={entry: message}, reads=reads, cacheable=False)
        foreign: list[str] = []
        try:
            kernel = _find(module, program, entry)
            foreign = _foreign_files(kernel)
            outcome = work(kernel)
        except Rejected as rejection:
            outcome = Outcome(toolchain, rejected={entry: str(rejection)})
    if not foreign:
        return replace(outcome, reads=reads)
    note = (
        f"{entry} calls into {listing(foreign, most=3)}, outside the recipe's folders, so it is "
        "compiled on every build. Add the folder that it is imported from to `include`."
    )
    return replace(outcome, reads=reads, note=f"{outcome.note} {note}".strip(), cacheable=False)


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
        for name in [n for n, m in sys.modules.items() if n not in before and _is_users(n, m)]:
            del sys.modules[name]
        for place in [place for place in sys.path_importer_cache if f"{place}/".startswith(HERE)]:
            del sys.path_importer_cache[place]
        linecache.clearcache()
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(environment)


def _is_users(name: str, module: object) -> bool:
    # Not `getattr`, which makes a lazy module load.
    fields = object.__getattribute__(module, "__dict__") if type(module) is ModuleType else {}
    spec = fields.get("__spec__")
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return name.partition(".")[0] == _PACKAGE or any(place.startswith(HERE) for place in places)


def _import(program: Program, sandbox: Sandbox) -> ModuleType:
    """Import the source inside a package, so that it shadows nothing and relative imports work."""

    def marker(folder: str) -> str:
        return posixpath.normpath(posixpath.join(folder, "__init__.py"))

    if program.source not in sandbox.snapshot.files:
        return importlib.import_module(program.source)
    top, file = posixpath.split(program.source)
    parts = [posixpath.splitext(file)[0]]
    while posixpath.basename(top) not in ("", "..") and all(
        marker(folder) in sandbox.snapshot.files for folder in (top, posixpath.dirname(top))
    ):
        top, name = posixpath.split(top)
        parts.insert(0, name)
    name = _PACKAGE
    for depth, part in enumerate(parts):
        folder = posixpath.join(top, *parts[:depth])
        if marker(folder) in sandbox.snapshot.files:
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
        fix = "Install it, or add the folder that it is imported from to `include`."
    return f"{place}: {cause}\n{fix}"


def _find(module: ModuleType, program: Program, entry: str) -> Any:
    found: Any = module
    for name in entry.split("."):
        if not hasattr(found, name):
            known = [other for other in dir(found) if not other.startswith("__")]
            raise Rejected(f"{program.source} has no {entry!r}. {suggestion(name, known)}")
        found = getattr(found, name)
    return found


def _foreign_files(kernel: Any) -> list[str]:
    """The files that a kernel reaches by name, and that neither a snapshot nor a version covers."""
    files, seen = set(), set()
    queue: list[tuple[Any, frozenset[str]]] = [(kernel, frozenset())]
    for item, names in queue:
        if (id(item), names) in seen:
            continue
        seen.add((id(item), names))
        fields = getattr(item, "__dict__", {})
        if isinstance(item, ModuleType):
            if _is_untrusted(item.__name__):
                # `torch.float16` is a mere dtype, but modules below `torch` hold jit functions.
                files.add(HERE if item.__name__ == "torch" else fields.get("__file__") or HERE)
                queue += [(fields[name], names) for name in names & fields.keys()]
        elif wrapped := [fields[key] for key in ("fn", "__wrapped__") if key in fields]:
            queue.append((wrapped[0], frozenset()))
        elif annotated := fields.get("_annotated_function"):
            queue.append((annotated.pyfunc, frozenset()))
        elif isinstance(item, FunctionType) and _is_untrusted(item.__module__ or ""):
            files.add(item.__code__.co_filename)
            used, scope = frozenset(_names(item.__code__)), item.__globals__
            queue += [(scope[name], used) for name in used & scope.keys()]
    return sorted(file for file in files if not file.startswith(HERE))


def _is_untrusted(module: str) -> bool:
    return module.partition(".")[0] not in _TRUSTED


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
