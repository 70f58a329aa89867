"""A kernel as a program sees it."""

import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, TypeVar

from kbundle.model.candidates import Candidate, Value, describe
from kbundle.model.errors import ArgumentError, suggestion
from kbundle.model.rules import Rules
from kbundle.runtime.calls import Call, number
from kbundle.runtime.dispatch import Choice
from kbundle.runtime.launch import DroppedLaunch, Launch
from kbundle.runtime.memo import Memo, epoch
from kbundle.runtime.plan import Plan
from kbundle.runtime.recorder import note
from kbundle.runtime.resolver import DroppedError, Resolver, reads_the_same

Dims = int | tuple[int, ...] | list[int] | None
_Result = TypeVar("_Result")
_NO_SHAPE = (None, None, None)


class Kernel:
    """A family of candidates. Calling it picks one and launches it, from any thread."""

    def __init__(self, resolver: Resolver, rules: Rules, pinned: Mapping[str, Value]) -> None:
        self._resolver, self._rules, self._pinned = resolver, rules, pinned
        self._memo: Memo[Plan] = Memo(rules)
        self._readers, self._plans = self._memo.readers, self._memo.entries
        self._specialized: dict[Any, Kernel] = {}

    @property
    def name(self) -> str:
        return self._rules.name

    @property
    def params(self) -> Mapping[str, Value]:
        """The parameters that `specialize`, or an operation, has fixed."""
        return MappingProxyType(self._pinned)

    def __call__(
        self,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
    ) -> None:
        try:
            key, values, handle = self._readers[tuple(map(type, args))](stream, *args)
            if grid is not None or block is not None or shared is not None:
                size = None if shared is None else operator.index(shared)
                key = key, _whole(grid), _whole(block), size
            plan = self._plans[key]
        except Exception:
            # A new kind of call, or a bad one. The long way round tells which, and why.
            pass
        else:
            return plan.launch(values, handle)
        with suppress(DroppedError):
            self._launch_afresh(args, stream, (grid, block, shared))
        return None

    def specialize(self, /, **params: Value) -> "Kernel":
        """This kernel with some parameters fixed."""
        names = self._rules.space.names
        pinned = dict(self._pinned)
        for name, given in params.items():
            if name not in names:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}. {suggestion(name, names)}"
                )
            if (value := str(given) if isinstance(given, str) else number(given)) is None:
                raise ArgumentError(
                    f"{self.name}: {name}={given!r:.60} is not a number, a string or a bool."
                )
            pinned[name] = value
        key = frozenset((name, type(value), value) for name, value in pinned.items())
        if key not in self._specialized:
            self._specialized[key] = Kernel(self._resolver, self._rules, pinned)
        return self._specialized[key]

    def resolve(
        self,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
    ) -> Candidate:
        """The candidate that this call would get. Nothing is loaded, launched or recorded."""
        call = self._call(args, stream, (grid, block, shared), launching=False)
        candidate = self._resolver.resolve(call).choice.variant.candidate
        return Candidate(candidate.kernel, dict(candidate.params))

    def warm(
        self,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
    ) -> None:
        """Do all that this call would, short of launching. Arrays may be `kbundle.meta`."""
        call = self._call(args, stream, (grid, block, shared), launching=False)
        with suppress(DroppedError):
            resolution = self._resolver.resolve(call)
            resolution.load()
            note(resolution.choice, 0)

    def prepare(
        self,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
    ) -> Launch:
        """This call, bound and packed but not submitted."""
        call = self._call(args, stream, (grid, block, shared), launching=True)
        self._resolver.settle(call)
        try:
            return Launch(self._resolver, call, stream)
        except DroppedError:
            return DroppedLaunch()

    def operation(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Decorate a function of several launches, so that they are chosen and tuned as one.

        The result is called with this kernel's arguments. `function` gets them too, after this
        kernel fixed to the chosen candidate. Keywords pass through.
        """
        memo: Memo[tuple[Kernel, Choice]] = Memo(self._rules)

        @functools.wraps(function)
        def operation(*args: Any, **keywords: Any) -> Any:
            stream = keywords.get("stream")
            try:
                kernel, choice = memo.entries[memo.reader(args)(stream, *args)[0]]
            except Exception:
                kernel = None
            if kernel is None:
                call = self._call(args, stream, _NO_SHAPE, launching=True)
                self._resolver.settle(
                    call, lambda params: function(self.specialize(**params), *args, **keywords)
                )
                since = epoch()
                try:
                    resolution = self._resolver.resolve(call, checked=False)
                except DroppedError:
                    return None
                choice = resolution.choice
                kernel = self.specialize(**choice.variant.candidate.params)
                key = memo.fingerprint(args, stream, call.device)
                if key and reads_the_same(self._rules, resolution.call.rules):
                    memo.remember(key, (kernel, choice), since)
            note(choice, 0)
            return function(kernel, *args, **keywords)

        return operation

    def __repr__(self) -> str:
        fixed = f" with {describe(self._pinned)}" if self._pinned else ""
        return f"<kbundle.Kernel {self.name}({', '.join(self._rules.args)}){fixed}>"

    def _call(self, args: Any, stream: Any, shape: tuple[Any, Any, Any], launching: bool) -> Call:
        return Call.of(self._rules, self._pinned, args, stream, shape, launching=launching)

    def _launch_afresh(self, args: Any, stream: Any, shape: tuple[Any, Any, Any]) -> None:
        call = self._call(args, stream, shape, launching=True)
        self._resolver.settle(call)
        since = epoch()
        resolution = self._resolver.resolve(call)
        plan = resolution.plan()
        key = self._memo.fingerprint(args, stream, call.device)
        if key and reads_the_same(self._rules, resolution.call.rules):
            if any(map(operator.is_not, shape, _NO_SHAPE)):
                key = key, *map(_whole, shape)
            self._memo.remember(key, plan, since)
        plan.launch(call.values, call.stream)


def _whole(dims: Any) -> Any:
    """As given, 2.0 would pass for 2, and a tensor for whatever it held the last time."""
    if dims is None or type(dims) is int:
        return dims
    if isinstance(dims, (tuple, list)):
        return tuple(map(operator.index, dims))
    return operator.index(dims)
