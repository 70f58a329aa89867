"""Records what tracing reads besides its arguments. A shortcut serves only if none has changed.

While a program ships, tracing is watched for the code that it runs and the names that this code
uses. Anything with one of those names, in a module or class that the code can reach, counts as
read. So do the files of those modules. Production compares only these reads, and does not trace.
"""

import builtins
import dis
import hashlib
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import accumulate, chain
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from kbundle.jits.spelling import SCALARS, Speller, Unspellable, is_special
from kbundle.jits.traced import shown
from kbundle.model.builds import differences
from kbundle.model.errors import listing
from kbundle.system.locks import Lock

_PLACES = "HOME", "PATH", "DIR", "ROOT", "ROOTS", "LIBS"
_CONTAINERS = dict, list, set
_PLAIN = "Namespace", "SimpleNamespace"
_STORE = dis.opmap["STORE_GLOBAL"]


class Reads(NamedTuple):
    names: str
    """The names that were used, separated by spaces."""
    modules: dict[str, tuple[str, str]]
    """For each module, a digest of its file and a digest of its values."""
    settings: dict[str, str]
    """The libraries' plain globals, which a message can show."""
    late: list[str]
    """The JIT's modules that tracing itself imported."""


class Watcher(Speller):
    """Watches the packages of one JIT, and those of some libraries that are written in it."""

    def __init__(
        self, jit: Sequence[str], libraries: Sequence[str] = (), added: Sequence[str] = ()
    ) -> None:
        """`added` names the attributes that the JIT gives its own classes as it traces."""
        super().__init__([*jit, *libraries])
        self._libraries = tuple(f"{package}." for package in libraries)
        self._lock = Lock()
        self._views: dict[str, _View] = {}
        self._viewed: set[str] = set()
        # These grow with each trace, since a later one may reuse what an earlier one worked out.
        self._names: set[str] = set()
        self._modules: set[str] = set()
        self._late: set[str] = set()
        self._assigned = {*added}
        """The names in `added`, and the private globals of the JIT that tracing assigns. These are
        the JIT's working state, and do not count as reads."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        def note(frame: FrameType, *_: object) -> None:
            ran[id(frame.f_code)] = frame.f_code, frame.f_globals.get("__name__", "")

        ran: dict[int, tuple[CodeType, str]] = {}
        before, imported = sys.gettrace(), {*sys.modules}
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(before)
        with self._lock:
            late = filter(self.owns, {*sys.modules} - imported)
            self._late.update(module for module in late if not self.is_library(module))
            self._note(ran.values())

    def _note(self, ran: Iterable[tuple[CodeType, str]]) -> None:
        for code, module in ran:
            if self.owns(module) and code.co_name != "<module>":
                texts = (each for each in code.co_consts if type(each) is str)
                self._names.update(code.co_names, code.co_qualname.split("."), texts)
                packages = ["", *accumulate(f"{part}." for part in module.split("."))]
                imports = (f"{p}{name}".rstrip(".") for p in packages for name in code.co_names)
                self._modules.update(filter(sys.modules.get, imports), [module])
                if _STORE in code.co_code[::2] and not self.is_library(module):
                    stores = (i.argval for i in dis.get_instructions(code) if i.opcode == _STORE)
                    self._assigned.update(name for name in stores if name.startswith("_"))

    def record(self, classes: Iterable[type] = ()) -> Reads:
        """Return all that tracing has read so far. Raises Unspellable.

        `classes` are the classes of the call's arguments.
        """
        with self._lock:
            scopes = self._reachable([*map(sys.modules.get, self._modules), *classes])
            names, late = self._names - self._assigned, sorted(self._late)
        members = [item for scope in (*scopes, builtins) for item in vars(scope).copy().items()]
        used = {name for name, _ in members if name in names and not name.startswith("__")}
        # Python calls special methods with no mention of their names.
        special = (name for name, value in members if is_special(name, value))
        own = (scope.__qualname__.split(".") for scope in scopes if isinstance(scope, type))
        modules = sorted(scope.__name__ for scope in scopes if isinstance(scope, ModuleType))
        reads = self._read(used := used.union(special, *own), filter(_file_digest, modules))
        return reads._replace(names=" ".join(sorted(used)), late=late)

    def change(self, reads: Reads) -> str:
        """Describe how this process differs from `reads`. The text is empty if it does not."""
        for name, (file, _) in reads.modules.items():
            if _file_digest(name) != file:
                return f"the source file of {name} differs"
        # A module that only tracing imports, and that is not imported yet, cannot have been
        # changed.
        modules = [name for name in reads.modules if name in sys.modules or name not in reads.late]
        try:
            for name in modules:
                import_module(name)
            now = self._read({*reads.names.split()}, modules)
        except (ImportError, Unspellable) as error:
            return str(error)
        changed = (name for name in modules if now.modules[name] != reads.modules[name])
        found = (f"a global or a class of {name} differs" for name in changed)
        return listing([*differences(reads.settings, now.settings), *found], most=4)

    def instance(self, value: Any) -> str:
        """Spell a library's object by all of its attributes.

        Any other object, such as a `Float32`, is spelled by its type and its numbers.
        """
        kind, attributes = type(value), getattr(value, "__dict__", {})
        if hasattr(kind, "__array__"):
            raise Unspellable(f"a {kind.__name__}")
        if not (attributes and (kind.__name__ in _PLAIN or self.is_library(kind.__module__))):
            public = (item for item in attributes.items() if item[0][0] != "_")
            numbers = [item for item in public if type(item[1]) in (int, float)]
            return self.spell((kind, numbers) if self.owns(kind.__module__) else kind)
        text = self.once(value, self.attributes)
        del self.met[id(value)]  # It may have changed by the next call.
        return text

    def is_library(self, module: str) -> bool:
        return f"{module}.".startswith(self._libraries)

    def _reachable(self, waiting: list[Any]) -> set[Any]:
        found = set()
        while waiting:
            if issubclass(type(scope := waiting.pop()), type | ModuleType) and scope not in found:
                is_class = isinstance(scope, type)
                if self.owns(module := scope.__module__ if is_class else scope.__name__):
                    found.add(scope)
                    waiting += (
                        value for n, value in vars(scope).copy().items() if n in self._names
                    )
                    waiting += (*scope.__bases__, sys.modules.get(module)) if is_class else ()
        return found

    def _read(self, names: set[str], modules: Iterable[str]) -> Reads:
        """Read the values that these names have in these modules.

        The views are kept between calls, since each call tends to add only a few names.
        """
        reads = Reads("", {}, {}, [])
        with self._lock:
            if not names >= self._viewed:
                self._views.clear()
            added, self._viewed = names - self._viewed, names
            for kept in self._views.values():
                kept.unread |= added
            for module in modules:
                if not ((view := self._views.pop(module, None)) and view.is_current()):
                    view = _View(self, module)
                view.read(names)
                self._views[module] = view
                reads.modules[module] = _file_digest(module), view.digest
                reads.settings.update(view.settings)
        return reads


class _View:
    """Caches the values that some names have in a module and its classes, for quick rechecks."""

    def __init__(self, watcher: Watcher, module: str) -> None:
        self._spell, self._module = watcher.spell, module
        self._is_jit = not watcher.is_library(module)
        self._scopes: dict[str, Any] = {}
        self._values: list[object] = []
        self._mutable: list[tuple[object, str]] = []
        self._texts: list[str] = []
        self.unread: set[str] = set()
        self.settings: dict[str, str] = {}
        self.digest = ""

    def is_current(self) -> bool:
        now = [*chain.from_iterable([scope.values() for scope in self._scopes.values()])]
        with suppress(Unspellable):
            is_same = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
            return is_same and all(self._spell(value) == text for value, text in self._mutable)
        return False

    def read(self, names: set[str]) -> None:
        count = len(self._texts)
        for title, scope in [*self._scopes.items()]:
            for name in scope.keys() & self.unread:
                self._read(title, name, scope[name], names)
        self.unread.clear()
        if not self._scopes:
            self._enter(self._module, sys.modules[self._module], names)
        if len(self._texts) > count or not self.digest:
            self.digest = _digest("\n".join(sorted(self._texts)).encode())

    def _enter(self, title: str, owner: object, names: set[str]) -> None:
        self._scopes[title] = scope = vars(owner)
        self._values += scope.values()
        for name in scope.keys() & names:
            self._read(title, name, scope[name], names)

    def _read(self, title: str, name: str, value: Any, names: set[str]) -> None:
        kind, place = type(value), f"{title}.{name}"
        if kind is not FunctionType and self._is_incidental(place, name, value):
            return
        try:
            text = self._spell(value)
            if text == place and issubclass(kind, type):
                self._enter(place, value, names)
                text = self._spell(value.__bases__)
            elif kind in _CONTAINERS or not (self._is_jit or kind is FunctionType):
                self._mutable.append((value, text))
        except Unspellable as error:
            error.place = error.place or place
            raise
        if kind in SCALARS and title == self._module and not self._is_jit:
            self.settings[place] = shown(text)
        else:
            self._texts.append(f"{place}={text}")

    def _is_incidental(self, place: str, name: str, value: object) -> bool:
        """Whether a value is an imported submodule, tracing's state, or a path of the JIT's."""
        if type(value) is ModuleType:
            return value.__name__ == place
        is_state = name[0] == "_" and type(value) in _CONTAINERS
        return self._is_jit and (is_state or name.endswith(_PLACES))


@cache
def _file_digest(module: str) -> str:
    """Return a digest of a module's file without importing it, or "" if it is not Python source."""
    package, *rest = module.split(".")
    for root in getattr(sys.modules.get(package), "__path__", ()):
        for path in (Path(f"{Path(root, *rest)}.py"), Path(root, *rest, "__init__.py")):
            if path.is_file():
                return _digest(path.read_bytes())
    return ""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
