"""Tells torch's code from foreign code, and sees whether any of that runs while a graph is made.

Foreign code can read anything, so no key can stand for what it did.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from traceback import walk_stack
from types import FrameType
from typing import Any

_OWN = frozenset({
    *("torch", "torchgen", "functorch", "triton", "kbundle", "numpy", "sympy", "mpmath"),
    *("networkx", "jinja2", "markupsafe", "filelock", "fsspec", "typing_extensions", "optree"),
    *("opt_einsum", "packaging", "setuptools", "tabulate", "tqdm", "dill", "pybind11_builtins"),
})  # fmt: skip
"""torch, and the packages that it computes with."""
_BYSTANDERS = ("importlib", "_frozen_importlib", "logging", "warnings")
"""Code that these modules call has no part in a graph."""
_STANDARD = os.path.dirname(os.__file__)


@cache
def is_foreign(module: object) -> bool:
    """Whether the named module is outside torch, its dependencies and the standard library.

    The file is checked too, since a program's module may have a standard module's name.
    """
    package = module.partition(".")[0] if isinstance(module, str) else "torch"
    if package in _OWN or package.startswith("namedtuple_"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
    return not (package in sys.stdlib_module_names and file.startswith(_STANDARD))


@contextmanager
def watching(found: Callable[[str], None], operators: Collection[str]) -> Iterator[None]:
    """Tell `found` the name of the first foreign function that runs in the block.

    The fake functions of `operators` do not count. Python runs at half its speed meanwhile.
    """
    harmless: set[str] = set()
    outside = {frame for frame, _ in walk_stack(sys._getframe())}

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if (file := frame.f_code.co_filename) in harmless:
            return
        module = frame.f_globals.get("__name__")
        if not is_foreign(module):
            if not file.startswith("<"):
                harmless.add(file)
        elif not _is_excused(frame, outside, operators):
            sys.settrace(None)
            found(f"{module}.{frame.f_code.co_qualname.replace('<locals>.', '')}")

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _is_excused(
    frame: FrameType | None, outside: set[FrameType], operators: Collection[str]
) -> bool:
    while frame and frame not in outside:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        if module.partition(".")[0] in _BYSTANDERS or function.endswith(".__del__"):
            return True
        if function == "FakeTensorMode.dispatch" and str(frame.f_locals["func"]) in operators:
            return True
        frame = frame.f_back
    return False
