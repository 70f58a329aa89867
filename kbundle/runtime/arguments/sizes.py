"""Validates the sizes that callers give: shapes, grids and byte counts."""

import operator
from typing import Any

from kbundle.model.code import Dim3
from kbundle.model.errors import ArgumentError
from kbundle.model.requests import NO_OVERRIDES, Overrides

Dims = int | tuple[int, ...] | list[int] | None


def overrides(grid: Any, block: Any, shared: Any) -> Overrides:
    """Validate a call's `grid=`, `block=` and `shared=`, and pad the first two to three axes."""
    if grid is None and block is None and shared is None:
        return NO_OVERRIDES
    size = None if shared is None else amount("shared", shared)
    return _dimensions("grid", grid), _dimensions("block", block), size


def amount(name: str, given: Any) -> int:
    """Return `given` as an int that is not negative, or raise an error that mentions `name`."""
    if not hasattr(given, "__index__") or operator.index(given) < 0:
        raise ArgumentError(
            f"{name}: expected a whole number, 0 or more, but got {given!r}.",
            "Pass an int that is not negative. To divide sizes, use `//`.",
        )
    return operator.index(given)


def _dimensions(name: str, given: Any) -> Dim3 | None:
    if given is None:
        return None
    if not isinstance(given, (tuple, list)):
        return amount(name, given), 1, 1
    if not 1 <= len(given) <= 3:
        raise ArgumentError(f"{name}={given!r} has {len(given)} dimensions.", "Give one to three.")
    x, y, z = [*given, 1, 1][:3]
    if type(x) is type(y) is type(z) is int and x | y | z >= 0:
        return x, y, z
    return amount(name, x), amount(name, y), amount(name, z)
