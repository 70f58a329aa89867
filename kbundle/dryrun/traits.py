"""What the dry run needs to know of an operator, read once from its schema and its kernels."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_"}
_IGNORES_FIRST = re.compile(
    r".*_like|new_.*|(_foreach_)?(copy|fill|zero)_"
    r"|(normal|uniform|random|bernoulli|exponential|geometric|cauchy|log_normal)_"
)
_ONE_DEVICE = re.compile(
    r"(add|b|badd?b)?mm|mv|dot|cat|stack|convolution|embedding|gather|index_select|scatter_?"
    r"|nll_loss_forward|native_(layer|batch|group)_norm"
)


@dataclass(frozen=True)
class Traits:
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    unread: tuple[str, ...]
    """Arguments whose values make no difference to the result."""
    returned: tuple[str | None, ...]
    """For each result, the written argument that it is."""
    custom: bool
    view: bool
    """It touches no values."""
    composite: bool
    """It is made of other operators."""
    autocast: bool
    """Autocast has a rule for it, and is off for its parts."""
    empty: bool
    random: bool
    pointwise: bool
    data_dependent: bool
    """Values decide its result's shape, or its result is a Python value."""
    one_device: bool
    """It is known to refuse a mixture of devices."""

    def bind(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def inputs(self, bound: dict[str, Any]) -> Iterator[Any]:
        return tensors_in(value for name, value in bound.items() if name not in self.unread)

    def outputs(self, bound: dict[str, Any]) -> Iterator[Any]:
        return tensors_in(map(bound.get, self.written))


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@functools.cache
def traits_of(op: Any) -> Traits:
    schema, tags = op._schema, set(op.tags)
    name = schema.name.partition("::")[2]
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unread = [argument.name for argument in written if argument.kwarg_only]
    if _IGNORES_FIRST.fullmatch(name):
        unread.append(schema.arguments[0].name)
    by_alias = {frozenset(a.alias_info.before_set): a.name for a in written}
    aliases = [r.alias_info and frozenset(r.alias_info.before_set) for r in schema.returns]
    return Traits(
        name=name,
        arguments=tuple(argument.name for argument in schema.arguments),
        written=tuple(argument.name for argument in written),
        unread=tuple(unread),
        returned=tuple(map(by_alias.get, aliases)),
        custom=op.namespace not in ("aten", "prims"),
        view=op.is_view or torch.Tag.inplace_view in tags or name in _UNDECLARED_VIEWS,
        composite=_has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, "CPU"),
        autocast=_has_kernel(op, "AutocastCUDA"),
        empty="empty" in name.split("_"),
        random=torch.Tag.nondeterministic_seeded in tags,
        pointwise=torch.Tag.pointwise in tags,
        data_dependent=bool(
            tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        ),
        one_device=torch.Tag.pointwise in tags or bool(_ONE_DEVICE.fullmatch(name)),
    )


def _has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return bool(
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def has_python_body(op: Any, backend: str, *, generic: bool = True) -> bool:
    """Whether the kernel that `backend` would run was registered from Python.

    With `generic`, that may be one for all backends.
    """
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    kernels = torch._C._dispatch_dump(op.name())
    for key in (backend, "CompositeExplicitAutograd") if generic else (backend,):
        if found := re.search(rf"^{key}(?:\[alias\])?: registered at (.*?):\d+ ::", kernels, re.M):
            return not found[1].endswith((".cpp", ".cc", ".cxx", ".cu", ".h", ".hpp", ".cuh"))
    return False
