"""A kernel as a program sees it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from kbundle.model.bounded import remember
from kbundle.model.candidates import NONE, Candidate, Value, describe
from kbundle.model.dtypes import dtype_named
from kbundle.model.errors import ArgumentError, suggestion
from kbundle.model.requests import NO_OVERRIDES, Overrides
from kbundle.model.rules import Rules
from kbundle.runtime.arguments.calls import Call, in_order, number
from kbundle.runtime.arguments.sizes import Dims, overrides
from kbundle.runtime.devices.workspaces import Workspace, running
from kbundle.runtime.launch.launcher import Launcher
from kbundle.runtime.launch.memo import Memo
from kbundle.runtime.launch.prepared import Launch
from kbundle.runtime.launch.resolver import Resolution, Resolver
from kbundle.runtime.launch.uncopyable import Uncopyable
from kbundle.runtime.launch.uses import listeners, note_use

_Result = TypeVar("_Result")


class Kernel(Uncopyable):
    """A family of candidates. Calling it picks one and launches it, from any thread."""

    def __init__(self, resolver: Resolver, rules: Rules, pinned: Mapping[str, Value]) -> None:
        self._resolver, self._rules, self._pinned = resolver, rules, pinned
        self._memo: Memo[Launcher] = Memo(resolver, rules, checked=True)
        self._specialized: dict[Any, Kernel] = {}

    @property
    def name(self) -> str:
        return self._rules.name

    @property
    def args(self) -> tuple[str, ...]:
        """The names of its arguments, in order. Empty if the recipe gives none."""
        return self._rules.args

    @property
    def params(self) -> Mapping[str, Value]:
        """The parameters that `specialize`, or an operation, has fixed."""
        return MappingProxyType(self._pinned)

    def __call__(
        self,
        /,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
        **named: Any,
    ) -> None:
        if named:
            args = in_order(self._rules, args, named)
        sizes = NO_OVERRIDES
        try:
            kind, facts, values, handle = self._memo.readers.read(stream, args)
            memo, key = self._memo.kinds[kind], facts
            if grid is not None or block is not None or shared is not None:
                key = facts, (sizes := overrides(grid, block, shared))
            found = memo.answers.get(key)
            if not found or (listeners and not found[2]):
                found = memo.answer(facts, sizes, values)
        except Exception:
            # A new kind of call, or a bad one. The resolver tells which, and why.
            found = None
        if not found:
            return self._launch_afresh(args, stream, overrides(grid, block, shared))
        launcher, geometry, choice = found
        launcher.launch(geometry, values, handle)
        if listeners and choice:
            note_use(choice, 1)
        return None

    def specialize(self, /, **params: object) -> "Kernel":
        """This kernel with some parameters fixed, each to a number, a string, a dtype or None."""
        names = self._rules.space.names
        pinned = dict(self._pinned)
        for name, given in params.items():
            if name not in names:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}.", suggestion(name, names)
                )
            if (value := _spelled(given, self._rules.space.choices[name])) is None:
                raise ArgumentError(
                    f"{self.name}: {name}={given!r:.60} is not a number, a string, a bool, a dtype "
                    "or None."
                )
            pinned[name] = value
        key = frozenset((name, type(value), value) for name, value in pinned.items())
        known = self._specialized.get(key)
        return known or remember(
            self._specialized, key, Kernel(self._resolver, self._rules, pinned)
        )

    def resolve(
        self,
        /,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
        **named: Any,
    ) -> Candidate:
        """The candidate that this call would get. Nothing is loaded, launched or recorded."""
        call = self._call(args, named, stream, overrides(grid, block, shared), launching=False)
        candidate = self._resolver.resolve(call).choice.variant.candidate
        return Candidate(candidate.kernel, dict(candidate.params))

    def warm(
        self,
        /,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
        **named: Any,
    ) -> None:
        """Do all that this call would, short of launching. Arrays may be `kbundle.meta`."""
        sizes = NO_OVERRIDES
        if grid is not None or block is not None or shared is not None:
            sizes = overrides(grid, block, shared)
        if named:
            args = in_order(self._rules, args, named)
        try:
            kind, facts, values, _ = self._warmed.readers.read(stream, args)
            memo = self._warmed.kinds[kind]
            found = memo.answers.get(facts if sizes is NO_OVERRIDES else (facts, sizes))
            if not found or (listeners and not found[2]):
                found = memo.answer(facts, sizes, values)
        except Exception:
            found = None
        if found:
            launcher, _, choice = found
            launcher.packing.pack(values)
        else:
            call = self._call(args, {}, stream, sizes, launching=False)
            choice = self._warmed.resolve(call, args, stream, Resolution.launcher)[1].choice
        if choice:
            note_use(choice, 0)

    def prepare(
        self,
        /,
        *args: Any,
        stream: Any = None,
        grid: Dims = None,
        block: Dims = None,
        shared: int | None = None,
        **named: Any,
    ) -> Launch:
        """This call, bound and packed but not submitted."""
        call = self._call(args, named, stream, overrides(grid, block, shared), launching=True)
        self._resolver.announce(call)
        return Launch(self._resolver, call, stream)

    def operation(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Decorate a function of several launches, so that they are chosen and tuned as one.

        The result is called with this kernel's arguments. `function` gets them too, after this
        kernel fixed to the chosen candidate, all by position. Other keywords pass through.
        """
        memo: Memo[Kernel] = Memo(self._resolver, self._rules, checked=False)

        def fixed_to(resolution: Resolution) -> Kernel:
            return self.specialize(**resolution.choice.variant.candidate.params)

        @functools.wraps(function)
        def operation(*args: Any, **keywords: Any) -> Any:
            if keywords and (rest := self.args[len(args) :]):
                named = {name: keywords.pop(name) for name in rest if name in keywords}
                args = in_order(self._rules, args, named)
            stream = keywords.get("stream")
            try:
                kind, facts, values, handle = memo.readers.read(stream, args)
                known = memo.kinds[kind]
                device, found = known.device, known.answers.get(facts)
                if not found or (listeners and not found[2]):
                    found = known.answer(facts, NO_OVERRIDES, values)
            except Exception:
                found = None
            if not found:
                call = self._call(args, {}, stream, NO_OVERRIDES, launching=True)
                self._resolver.announce(
                    call, lambda params: function(self.specialize(**params), *args, **keywords)
                )
                kernel, resolution = memo.resolve(call, args, stream, fixed_to)
                found = kernel, resolution.choice.geometry, resolution.choice
                device, handle = call.device, call.stream
            kernel, _, choice = found
            if choice:
                note_use(choice, 0)
            outer, running.operation = running.operation, (device, handle)
            try:
                return function(kernel, *args, **keywords)
            finally:
                own: object = running.operation
                running.operation = outer
                if type(own) is Workspace:
                    own.close()

        return operation

    def torch_op(self, *, mutates: Sequence[str] | None = None) -> Any:
        """This kernel as a PyTorch custom op, which `torch.compile` and `torch.export` can trace.

        `mutates` names the arguments that it writes: by default, its pointers to non-const.
        """
        from kbundle.runtime.launch.torch_op import torch_op

        return torch_op(self, self._resolver, self._rules, self._pinned, mutates)

    def __copy__(self) -> "Kernel":
        return self

    def __repr__(self) -> str:
        fixed = f" with {describe(self._pinned)}" if self._pinned else ""
        return f"<kbundle.Kernel {self.name}({', '.join(self._rules.args)}){fixed}>"

    @functools.cached_property
    def _warmed(self) -> Memo[Launcher]:
        """Apart from the launches' memo, which must not learn to take a placeholder."""
        return Memo(self._resolver, self._rules, checked=True, launching=False)

    def _call(
        self, args: Any, named: Mapping[str, Any], stream: Any, sizes: Overrides, launching: bool
    ) -> Call:
        args = in_order(self._rules, args, named) if named else args
        return Call.of(self._rules, self._pinned, args, stream, sizes, launching=launching)

    def _launch_afresh(self, args: Any, stream: Any, sizes: Overrides) -> None:
        call = self._call(args, {}, stream, sizes, launching=True)
        self._resolver.announce(call)
        launcher, resolution = self._memo.resolve(call, args, stream, Resolution.launcher)
        launcher.launch(resolution.choice.geometry, resolution.call.values, call.stream)
        note_use(resolution.choice, 1)


def _spelled(given: object, choices: Iterable[Value]) -> Value | None:
    """A value as the recipe writes it. Triton's, torch's and NumPy's dtypes are all alike."""
    if given is None or isinstance(given, str):
        return NONE if given is None else str(given)
    if (scalar := number(given)) is not None:
        return scalar
    # NumPy's are classes. Python's `float` is one too, and is no C++ `float`.
    is_class = isinstance(given, type) and given.__module__ != "builtins"
    if (dtype := dtype_named(getattr(given, "__name__", "") if is_class else str(given))) is None:
        return None
    names = (str(choice) for choice in choices)
    return next((name for name in names if dtype_named(name.removeprefix("tl.")) == dtype), dtype)
