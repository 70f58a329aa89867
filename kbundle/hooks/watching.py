"""Waits for a program to import a JIT or torch, and makes its child processes do the same.

Every process of a served program runs this as it starts, so it imports nothing.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from kbundle.hooks.table import Jit

FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
POPEN = "subprocess.Popen.__init__"
"""The one patch that does not go through `patch`, which this file cannot import."""
BINDINGS = "cuda.bindings.runtime"
VARIABLES = ("KBUNDLE_SESSION", "KBUNDLE_CAPTURE", "KBUNDLE_SERVE")


class _Watcher:
    """An import finder that calls `tell` just before and just after each watched module runs.

    The other finders do the finding. A `sought` module is reported as soon as it is looked for,
    since it may not be installed.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        tell: Callable[[str, bool], None],
        sought: tuple[str, ...] = (),
    ) -> None:
        self.watches_for_kbundle, self._tell, self._sought = names, tell, sought
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_sought = name in self._sought
        if not (is_sought or name in self.watches_for_kbundle) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            if is_sought:
                self._tell(name, True)
            spec = find(name, path)
        finally:
            self._finding.discard(name)
        if spec and spec.loader and not is_sought:
            spec.loader = _Loader(spec.loader, self._tell)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, tell: Callable[[str, bool], None]) -> None:
        self._loader, self._tell = loader, tell

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._tell(module.__name__, False)
        self._loader.exec_module(module)
        self._tell(module.__name__, True)


def watch_imports(jits: Mapping[str, Jit], on_import: Callable[[str, bool], None]) -> None:
    """Call `on_import` when torch, `BINDINGS`, a JIT's module or one of its packs is imported.

    Its arguments are the module's name, and whether the module has run yet.
    """
    watched = ("subprocess", "torch", BINDINGS, *{jit.module: None for jit in jits.values()})
    packs = tuple(pack for jit in jits.values() for pack in jit.packs)

    def tell(name: str, has_run: bool) -> None:
        if name != "subprocess":
            if any(variable in os.environ for variable in VARIABLES):
                on_import(name, has_run)
        elif has_run:
            _reach_children(sys.modules[name].Popen)

    if not any(getattr(f, "watches_for_kbundle", None) == watched for f in sys.meta_path):
        sys.meta_path.insert(0, _Watcher(watched, tell, packs))
    for name in (*packs, *watched):
        if name in sys.modules:
            tell(name, True)


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once the module has run, which may be now."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Watcher((name,), lambda _, has_run: action() if has_run else None))
    elif getattr(spec := sys.modules[name].__spec__, "_initializing", False):
        # The module is still running: it is what imports the JIT. Python then clears that flag.
        def __setattr__(self: Any, attribute: str, value: Any) -> None:
            before.__setattr__(self, attribute, value)
            if attribute == "_initializing" and not value and name in sys.modules:
                action()

        before: Any = type(spec)
        spec.__class__ = type(before.__name__, (before,), {"__setattr__": __setattr__})
    else:
        action()


def pending_imports() -> list[str]:
    """Return the watched modules that have not been imported yet."""
    names = (name for f in sys.meta_path for name in getattr(f, "watches_for_kbundle", ()))
    return [name for name in names if name not in sys.modules]


def child_environment(environment: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a copy of `environment` in which a new Python process is captured or served too."""
    text = {os.fsdecode(name): value for name, value in environment.items()}
    inherited = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    rest = (
        os.fsdecode(text.get("PYTHONPATH", "")).split(os.pathsep) if text.get("PYTHONPATH") else []
    )
    path = os.pathsep.join([FOLDER, *(entry for entry in rest if entry != FOLDER)])
    return {**inherited, **text, "PYTHONPATH": path}


def _reach_children(popen: Any) -> None:
    """Patch `Popen` to pass kbundle's variables and startup folder to every child.

    Otherwise a launcher that sets PYTHONPATH for its workers would leave those workers out.
    """
    start: Callable[..., None] = popen.__init__
    if getattr(start, "reaches_for_kbundle", False):
        return

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        if any(name in os.environ for name in VARIABLES) and len(args) < 11:
            given = options.get("env")
            options["env"] = child_environment(os.environ if given is None else given)
        start(self, *args, **options)

    vars(__init__).update(reaches_for_kbundle=True, __wrapped__=start)
    popen.__init__ = __init__


def find(name: str, path: Any) -> ModuleSpec | None:
    specs = (f.find_spec(name, path) for f in sys.meta_path if hasattr(f, "find_spec"))
    return next(filter(None, specs), None)
