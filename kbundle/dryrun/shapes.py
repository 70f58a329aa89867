"""Infers the layouts of an operator's results by its meta function, once per distinct call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kbundle.dryrun.traits import traits_of

_META = torch.device("meta")
_Generator = type(torch.default_generator)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def extent(self) -> int:
        """The number of storage elements from the tensor's first element to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if all(self.shape) else 0

    def empty(self, device: Any) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class _Scalar(NamedTuple):
    """A number with its type, as a cache key: 1, 1.0 and True are equal but give other dtypes."""

    kind: type
    value: Any


def infer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the operator's result with a `Layout` in place of each tensor.

    Raises whatever the meta function raises.
    """
    named = tuple((name, _described(value)) for name, value in kwargs.items())
    return _infer(op, _described(args), named, torch.get_default_dtype())


def filled(result: Any, make: Callable[[Layout], Any]) -> Any:
    """Return `result` with each layout replaced by the tensor that `make` gives for it."""
    if isinstance(result, Layout):
        return make(result)
    if isinstance(result, list | tuple):
        return type(result)(filled(item, make) for item in result)
    return result


@functools.lru_cache(8192)
def _infer(op: Any, args: Any, named: Any, default_dtype: Any) -> Any:
    kwargs = {name: _on_meta(value) for name, value in named}
    if "device" in traits_of(op).keywords:
        kwargs["device"] = _META
    return _layouts(op(*_on_meta(args), **kwargs))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, _Generator):
        return None
    return _Scalar(type(value), value) if isinstance(value, int | float | complex) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Layout):
        return value.empty(_META)
    if isinstance(value, _Scalar):
        return value.value
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


def _layouts(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return Layout.of(result)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_layouts, result))
    return result
