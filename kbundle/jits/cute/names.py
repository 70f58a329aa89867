"""What a CuTe DSL kernel is called. This needs nothing of CuTe DSL's, so it suits any release."""

import inspect
from collections.abc import Sequence
from typing import Any

from kbundle.jits.names import name_of


def kernel_name(function: Any, args: Sequence[Any]) -> str:
    """A method is named by its object's class, and `__call__` by that alone."""
    function = inspect.unwrap(function)
    if function.__code__.co_varnames[:1] == ("self",) and args:
        return f"{name_of(type(args[0]))}.{function.__name__}".removesuffix(".__call__")
    return name_of(function)
