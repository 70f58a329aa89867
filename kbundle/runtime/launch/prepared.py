"""Prepared launches. Submitting one costs three truth tests and the driver call."""

from dataclasses import replace
from typing import Any

from kbundle.model.errors import ArgumentError, KernelMissingError
from kbundle.runtime.arguments.arrays import Array
from kbundle.runtime.arguments.calls import Call, no_argument
from kbundle.runtime.arguments.foreign import adopt
from kbundle.runtime.devices.current import require_reachable, substitutes
from kbundle.runtime.devices.device import ArgumentProblem
from kbundle.runtime.devices.workspaces import note_escape
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.launcher import BoundLaunch
from kbundle.runtime.launch.resolver import Resolver
from kbundle.runtime.launch.uncopyable import Uncopyable
from kbundle.runtime.launch.uses import listeners, note_use

updates = [object()]
"""A token that is replaced whenever any launch is updated.

A graph compares it to tell, in one test, that none of its launches has changed.
"""


class Launch(Uncopyable):
    """A call that is resolved, packed and bound to its stream, as `Kernel.prepare` returns it.

    Call it to launch it, any number of times and from any thread. It keeps its arrays alive.
    """

    __slots__ = (
        "__weakref__",
        "_ask",
        "_bound",
        "_call",
        "_choice",
        "_in_stream_capture",
        "_owner",
        "_resolver",
        "_stream",
        "_submit",
    )

    def __init__(self, resolver: Resolver, call: Call, stream: object) -> None:
        note_escape()
        self._stream = stream  # Held so that its owner does not destroy it.
        resolution = resolver.resolve(call)
        self._call = resolution.call
        # `update` must resolve under the same rules as this call did.
        self._resolver = resolver if resolution.repeatable else resolution.resolver
        self._owner, self._choice = resolution.resolver, resolution.choice
        self._bound = BoundLaunch(resolution.launcher(), call.stream)
        self._bound.reshape(self._choice.geometry)
        self._bound.buffer.write(0, resolution.packing().pack(resolution.call.values))
        self._submit = self._bound.submit
        probe = self._bound.probe
        self._ask = probe.ask if probe else None
        self._in_stream_capture = probe.in_stream_capture if probe else None
        note_use(self._choice, 0)

    def __call__(self) -> None:
        """Launch the kernel with the current arguments, on the stream that it was prepared for."""
        if substitutes:
            require_reachable(self._call.device)
        if self._ask:
            self._ask()
            if self._in_stream_capture:
                self._bound.join_graph(self._call.stream)
        if self._submit()[0]:
            self._call.device.recover(self._submit, self._choice.variant.candidate)
        if listeners:
            note_use(self._choice, 1)

    def update(self, /, **arguments: Any) -> None:
        """Replace scalars and arrays by name, in this launch and in every `Graph` that has it.

        Either all the changes are made, or none is. Raises `ArgumentError` if an array has another
        shape or other strides, or if the change needs another candidate or geometry. No other
        thread may use this launch or its graphs during the update.
        """
        call = replace(self._call, args=self._changed(arguments))
        call.check_arrays(launching=True)
        choice = self._choice
        packed = self._owner.packing(call, choice.variant.function).pack(call.values)
        read = {fact.partition(".")[0] for fact in call.rules.facts}
        if not read.isdisjoint(arguments) and call.request() != self._call.request():
            choice = self._same_choice(call, ", ".join(arguments))
        note_escape()
        self._bound.buffer.write(0, packed)
        self._call, self._choice = call, choice
        updates[0] = object()
        note_use(choice, 0)

    def _same_choice(self, call: Call, changed: str) -> Choice:
        """Resolve the updated call, and raise unless its candidate and geometry are unchanged."""

        def refusal(needs: str) -> ArgumentError:
            subject = f"{call.rules.name}: changing {changed}"
            return ArgumentError(f"{subject} would need {needs}.", "Prepare another launch.")

        old = self._choice
        try:
            choice = self._resolver.resolve(call).choice
        except KernelMissingError as error:
            raise refusal("a candidate that the library lacks") from error
        if choice.variant.candidate != old.variant.candidate:
            raise refusal(f"{choice.variant.candidate}, not {old.variant.candidate}")
        if (new := choice.geometry) != old.geometry:
            shape = f"grid {new.grid}, block {new.block}, shared {new.shared}"
            raise refusal(f"another geometry ({shape})")
        return choice

    def _join_graph(self, stream: int) -> None:
        device = self._call.device
        self._bound.join_graph(stream)
        submit = device.bind(self._bound.node, stream).submit
        if submit()[0]:
            device.recover(submit, self._choice.variant.candidate)

    def _changed(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        call, names = self._call, self._call.rules.args
        adopted = adopt(list(arguments.values()), call.stream)
        args = list(call.args)
        for name, new in zip(arguments, adopted.args, strict=True):
            if name not in names:
                raise no_argument(call.rules, name)
            index = names.index(name)
            old, args[index] = args[index], new
            if isinstance(new, ArgumentProblem):
                raise call.error(index, new)
            both_arrays = isinstance(old, Array) and isinstance(new, Array)
            if both_arrays and (old.shape, old.strides) != (new.shape, new.strides):
                cause = (
                    f"has shape {new.shape} and strides {new.strides}, but the launch was prepared "
                    f"for {old.shape} and {old.strides}"
                )
                raise call.error(index, ArgumentProblem(cause, "Prepare another launch."))
        adopted.order()
        return tuple(args)
