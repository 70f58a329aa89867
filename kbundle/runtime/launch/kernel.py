"""Defines `Kernel`, the object that a program calls."""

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
    """One kernel of a library, with all its candidates. Call it to pick one and launch it.

    Get a kernel with `library["name"]`. Any thread may use it.
    """

    def __init__(self, resolver: Resolver, rules: Rules, pinned: Mapping[str, Value]) -> None:
        self._resolver, self._rules, self._pinned = resolver, rules, pinned
        self._memo: Memo[Launcher] = Memo(resolver, rules, checked=True)
        self._specialized: dict[Any, Kernel] = {}

    @property
    def name(self) -> str:
        """The kernel's name in the recipe."""
        return self._rules.name

    @property
    def args(self) -> tuple[str, ...]:
        """The names of the kernel's arguments, in order. Empty if the recipe gives none."""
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
        """Pick the candidate for these arguments, load it if need be, and launch it.

        Arguments go by position, or by the names in `args`. The call does not wait for the kernel
        to finish, and one with an empty grid is checked and skipped.

        `stream` is a torch or CuPy stream, anything with `__cuda_stream__`, or a handle. The
        default is torch's current stream if an argument is a torch tensor, or else a stream that an
        array names, or else the legacy default stream. `grid`, `block` and `shared` (bytes of
        dynamic shared memory) override the recipe's.

        Raises `ArgumentError` if an argument does not fit the kernel's signature, and
        `KernelMissingError` if no candidate can serve the call.
        """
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
            # The call is of a new kind, or is invalid. The resolver tells which, and why.
            found = None
        if not found:
            return self._resolve_and_launch(args, stream, overrides(grid, block, shared))
        launcher, geometry, choice = found
        launcher.launch(geometry, values, handle)
        if listeners and choice:
            note_use(choice, 1)
        return None

    def specialize(self, /, **params: object) -> "Kernel":
        """Return this kernel with some parameters fixed, as in `specialize(T="float")`.

        Each value is a number, a string, a bool, None, or a dtype of torch, NumPy or Triton. Calls
        of the result get only candidates with those values. This kernel is not changed.
        """
        names = self._rules.space.names
        pinned = dict(self._pinned)
        for name, given in params.items():
            if name not in names:
                raise ArgumentError(
                    f"{self.name} has no parameter {name!r}.", suggestion(name, names)
                )
            if (value := _as_recipe_value(given, self._rules.space.choices[name])) is None:
                raise ArgumentError(
                    f"{self.name}: {name}={given!r:.60} is not a number, a string, a bool, a dtype "
                    "or None.",
                    f"Pass one of the values that the recipe lists for {name}.",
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
        """Return the candidate that a call with these arguments would get.

        Nothing is loaded, launched or recorded. Arrays may be placeholders from `kbundle.meta`.
        """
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
        """Check the arguments and load the candidate as a call would, but launch nothing.

        The real call then compiles and loads nothing. A replay records the candidate, so it ships.
        Arrays may be placeholders from `kbundle.meta`.
        """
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
        """Resolve and pack a call without launching it, and return it as a `Launch`.

        Call the result to launch it, as often as needed, or put it in a `kbundle.graph`.
        """
        call = self._call(args, named, stream, overrides(grid, block, shared), launching=True)
        self._resolver.announce(call)
        return Launch(self._resolver, call, stream)

    def operation(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Decorate a function of several launches, so that they are chosen and tuned as one.

            @kernels["gemm"].operation
            def matmul(gemm, a, b, c, m, n, k): ...

        Call the result with this kernel's arguments, as in `matmul(a, b, c, m, n, k)`. `function`
        first gets this kernel, fixed to the candidate for those arguments, and then the arguments
        by position. Other keywords are passed on as they are. Memory that it allocates with
        `kbundle.empty` and drops is reused by later calls on the same stream.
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
        """Return this kernel as a PyTorch custom op, for `torch.compile` and `torch.export`.

        The op takes the arguments that `args` names, and returns None. `mutates` names the
        arguments that the kernel writes: by default, its pointers to non-const.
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
        """The memo for `warm`. Launches have their own, which must never accept a placeholder."""
        return Memo(self._resolver, self._rules, checked=True, launching=False)

    def _call(
        self, args: Any, named: Mapping[str, Any], stream: Any, sizes: Overrides, launching: bool
    ) -> Call:
        args = in_order(self._rules, args, named) if named else args
        return Call.of(self._rules, self._pinned, args, stream, sizes, launching=launching)

    def _resolve_and_launch(self, args: Any, stream: Any, sizes: Overrides) -> None:
        call = self._call(args, {}, stream, sizes, launching=True)
        self._resolver.announce(call)
        launcher, resolution = self._memo.resolve(call, args, stream, Resolution.launcher)
        launcher.launch(resolution.choice.geometry, resolution.call.values, call.stream)
        note_use(resolution.choice, 1)


def _as_recipe_value(given: object, choices: Iterable[Value]) -> Value | None:
    """Return a parameter's value as the recipe spells it, or None if it is of no usable type.

    A dtype of Triton, torch or NumPy becomes the entry of `choices` that names the same type.
    """
    if given is None or isinstance(given, str):
        return NONE if given is None else str(given)
    if (scalar := number(given)) is not None:
        return scalar
    # NumPy's dtypes may be classes. Python's `float` is a class too, but is not C++'s `float`.
    is_class = isinstance(given, type) and given.__module__ != "builtins"
    if (dtype := dtype_named(getattr(given, "__name__", "") if is_class else str(given))) is None:
        return None
    names = (str(choice) for choice in choices)
    return next((name for name in names if dtype_named(name.removeprefix("tl.")) == dtype), dtype)
