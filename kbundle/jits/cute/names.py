"""Names CuTe DSL kernels. This imports nothing of CuTe DSL, so it works with any release."""

import inspect
from collections.abc import Sequence
from typing import Any

from kbundle.jits.names import name_of


def kernel_name(function: Any, args: Sequence[Any]) -> str:
    """Return a kernel's name. A method is named after its object's class, without `.__call__`."""
    function = inspect.unwrap(function)
    if function.__code__.co_varnames[:1] == ("self",) and args:
        return f"{name_of(type(args[0]))}.{function.__name__}".removesuffix(".__call__")
    return name_of(function)
