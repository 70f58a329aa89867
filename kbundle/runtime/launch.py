"""Prepared launches. Submitting one costs three truth tests and the driver call."""

from dataclasses import replace
from typing import Any

from kbundle.model.errors import ArgumentError, DryRunError, KernelMissingError, suggestion
from kbundle.runtime.arrays import Array
from kbundle.runtime.calls import Call
from kbundle.runtime.device import Device
from kbundle.runtime.dispatch import Choice
from kbundle.runtime.dry import dry_runs
from kbundle.runtime.foreign import Unusable, adopt
from kbundle.runtime.plan import Slot
from kbundle.runtime.recorder import note, sinks
from kbundle.runtime.resolver import Resolver

updates = [object()]
"""Replaced whenever any launch is updated, so that a graph can tell in one test that none was."""


class Launch:
    """A call that is resolved, packed and bound to its stream. It keeps its arrays alive.

    Any thread may submit it. `update` must not overlap another thread's use of it.
    """

    __slots__ = (
        "__weakref__",
        "_call",
        "_choice",
        "_plan",
        "_probe",
        "_resolver",
        "_slot",
        "_stream",
        "_submit",
    )

    def __init__(self, resolver: Resolver, call: Call, stream: object) -> None:
        self._resolver, self._call = resolver, call
        self._stream = stream  # Held so that its owner does not destroy it.
        self._plan = resolver.resolve(call).plan()
        self._choice = self._plan.choice
        self._slot = Slot(self._plan, call.stream)
        self._slot.buffer.write(0, self._plan.packing.pack(call.values))
        self._submit, self._probe = self._slot.submit, self._slot.probe
        note(self._choice, 0)

    def __call__(self) -> None:
        if dry_runs:
            refuse_if_real(self._call.device)
        if self._probe and self._probe()[1]:
            self._slot.on_capture()
        if self._submit()[0]:
            self._call.device.recover(self._submit, self._choice.variant.candidate)
        if sinks:
            note(self._choice, 1)

    def update(self, /, **arguments: Any) -> None:
        """Change scalars and pointers, here and in every graph of this launch: all or none."""
        call = replace(self._call, args=self._changed(arguments))
        call.check_arrays(launching=True)
        choice = self._choice
        packed = self._resolver.packing(call, choice.variant.function).pack(call.values)
        read = {fact.partition(".")[0] for fact in call.rules.facts}
        if not read.isdisjoint(arguments) and call.request() != self._call.request():
            choice = self._same_choice(call, ", ".join(arguments))
        self._slot.buffer.write(0, packed)
        self._call, self._choice = call, choice
        updates[0] = object()
        note(choice, 0)

    def _same_choice(self, call: Call, changed: str) -> Choice:
        def refusal(needs: str) -> ArgumentError:
            subject = f"{call.rules.name}: changing {changed}"
            return ArgumentError(f"{subject} would need {needs}. Prepare another launch.")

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

    def _join_capture(self, stream: int) -> None:
        device = self._call.device
        self._slot.on_capture()
        submit = device.bind(self._slot.node, stream)
        if submit()[0]:
            device.recover(submit, self._choice.variant.candidate)

    def _changed(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        call, names = self._call, self._call.rules.args
        adopted = adopt(list(arguments.values()), call.stream)
        args = list(call.args)
        for name, new in zip(arguments, adopted.args, strict=True):
            if name not in names:
                hint = suggestion(name, names) if names else "Name them in the recipe's `args`."
                raise ArgumentError(f"{call.rules.name} has no argument {name!r}. {hint}")
            index = names.index(name)
            old, args[index] = args[index], new
            if isinstance(new, Unusable):
                raise call.error(index, new.cause, new.error)
            both_arrays = isinstance(old, Array) and isinstance(new, Array)
            if both_arrays and (old.shape, old.strides) != (new.shape, new.strides):
                raise call.error(
                    index,
                    f"has shape {new.shape} and strides {new.strides}, but the launch was prepared "
                    f"for {old.shape} and {old.strides}. Prepare another launch",
                )
        adopted.order()
        return tuple(args)


class DroppedLaunch(Launch):
    """Stands in for a launch that `kbundle check` has reported as a miss."""

    def __init__(self) -> None:
        pass

    def __call__(self) -> None:
        pass

    def update(self, /, **arguments: Any) -> None:
        pass


def refuse_if_real(device: Device) -> None:
    if device.ordinal is not None:
        raise DryRunError(
            "This was prepared for a real GPU, and a dry run is open. Prepare it in the dry run."
        )
