"""What the dry run needs to know of an operator, read once from its schema and its tags."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_"}
_DEPENDS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_OVERWRITE_OUTPUTS = ("_cummax_helper", "_cummin_helper")
_IGNORES_FIRST = re.compile(
    r".*_like|new_.*|(_foreach_)?(copy|fill|zero)_"
    r"|(normal|uniform|random|bernoulli|exponential|geometric|cauchy|log_normal)_"
)
SCATTERS = {
    torch.ops.aten.index_put_.default: "values",
    torch.ops.aten._index_put_impl_.default: "values",
    torch.ops.aten.index_copy_.default: "source",
    torch.ops.aten.scatter_.src: "src",
}
"""Operators that overwrite some elements and read none, each with the name of the argument that
holds the new values."""


class Traits:
    def __init__(self, op: Any) -> None:
        arguments, tags = op._schema.arguments, set(op.tags)
        written = [a for a in arguments if a.alias_info and a.alias_info.is_write]
        by_alias = {frozenset(a.alias_info.before_set): a.name for a in written}
        aliases = [r.alias_info and frozenset(r.alias_info.before_set) for r in op._schema.returns]
        self.name = name = str(op._schema.name.partition("::")[2])
        self.arguments = tuple(argument.name for argument in arguments)
        self.keywords = tuple(argument.name for argument in arguments if argument.kwarg_only)
        self.tensors = tuple(n for n, item in enumerate(arguments) if str(item.type) == "Tensor")
        """The positions of the arguments that must be tensors."""
        self.written = tuple(argument.name for argument in written)
        self.unread = tuple(a.name for a in written if a.kwarg_only or name in _OVERWRITE_OUTPUTS)
        """Arguments whose values make no difference to the result."""
        self.unread += self.arguments[:1] if _IGNORES_FIRST.fullmatch(name) else ()
        self.returned: tuple[str | None, ...] = tuple(map(by_alias.get, aliases))
        """For each result, the name of the written argument that it aliases, or None."""
        self.view = op.is_view or torch.Tag.inplace_view in tags or name in _UNDECLARED_VIEWS
        """Whether the operator only makes a view, and so touches no values."""
        self.adds_to_self = bool(re.fullmatch("(b?addb?m[mv]|addr)_?", name))
        self.empty = "empty" in name.split("_")
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.data_dependent = bool(tags & _DEPENDS_ON_DATA)
        """Whether input values decide the result's shape, or the result is a Python value."""


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


traits_of = functools.cache(Traits)
