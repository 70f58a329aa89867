"""One call of an operator, and the ways in which a dry run can carry it out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from kbundle.dryrun import errors, shapes
from kbundle.dryrun.libraries import core
from kbundle.dryrun.shapes import Layout
from kbundle.dryrun.traits import Traits, tensors_in
from kbundle.dryrun.values import tensors
from kbundle.dryrun.values.equivalents import EQUIVALENTS
from kbundle.dryrun.values.tensors import on_host
from kbundle.system.locks import Lock

_aten = torch.ops.aten
_borrowing = Lock()
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_SHAPED_BY_MASK_OR_LENGTHS = ("index", "masked_select", "_ctc_loss")
"""Operators whose result shape depends only on a mask or on lengths. torch's kernel reads no other
values from the device."""
_UPDATES_STATISTICS = re.compile(r"(native|cudnn)_batch_norm|batch_norm_(gather|update)_stats\w*")


class _NeedsValues(Exception):
    """A kernel of torch's tried to read a made-up value, which may be of no consequence."""


class Operation:
    def __init__(
        self,
        op: Any,
        traits: Traits,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        stock: Callable[..., Any],
        on_device: bool,
    ) -> None:
        for place in traits.tensors:
            if place < len(args) and type(args[place]) in _NUMBERS:
                args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
        self.op, self.traits, self.args, self.kwargs = op, traits, args, kwargs
        self.bound = dict(zip(traits.arguments, args, strict=False)) | kwargs
        self.stock, self.on_device = partial(stock, *args, **kwargs), on_device

    @property
    def needs_values(self) -> bool:
        """Whether input values decide the result's shape, or the result is a Python value."""
        traits = self.traits
        by_size = self.bound.get("output_size") is not None
        return (
            traits.data_dependent and traits.name not in _SHAPED_BY_MASK_OR_LENGTHS and not by_size
        )

    def inputs(self) -> Iterator[Any]:
        unread = self.traits.unread
        # A product such as `addmv` ignores the tensor that it adds to if `beta` is 0.
        if self.traits.adds_to_self and self.bound.get("beta") == 0:
            unread += ("self",)
        return tensors_in(value for name, value in self.bound.items() if name not in unread)

    def written(self) -> list[Any]:
        """Return the tensor arguments that the operator writes."""
        names = self.traits.written
        # The schemas of batch normalisation do not say that it updates these.
        if _UPDATES_STATISTICS.fullmatch(self.traits.name) and self.bound.get("training", True):
            names += ("running_mean", "running_var")
        return list(tensors_in(map(self.bound.get, names)))

    def operands(self) -> Iterator[Any]:
        """Yield the operator's input tensors and its integer arguments."""
        yield from self.inputs()
        yield from (value for value in self.bound.values() if type(value) is int)

    def outputs(self, result: Any) -> list[Any]:
        """Return the arguments that the operator wrote, and the tensors that it created."""
        written = self.written()
        if all(self.traits.returned):
            return written
        given = {tensor.data_ptr() for tensor in tensors_in(self.bound.values())}
        made = (t for t in tensors_in([result]) if t.is_cuda == self.on_device)
        return written + [tensor for tensor in made if tensor.data_ptr() not in given]

    def run_inside_another(self) -> Any:
        """Run an operator that another operator has called.

        The outer operator accounts for all values, so this call changes none on the device.
        """
        if not self.on_device:
            return self.stock()
        if self.needs_values or (self.traits.name == "copy_" and not self.args[0].is_cuda):
            if not all(map(tensors.is_real, self.inputs())):
                raise _NeedsValues
            return self.compute_alone()
        return self.stock()

    def shape(self) -> Any:
        """Return a result with the true shapes and strides, by running torch's kernel.

        If that kernel cannot run, the meta function is used. If both fail, this returns
        NotImplemented.
        """
        try:
            return self.stock()
        except _NeedsValues:
            refusal = ""
        except RuntimeError as error:
            # torch cannot hand Python a number that it has wrapped on the device, as `2 ** x` does.
            if not (refusal := core.refused().decode()) and "INTERNAL ASSERT" not in str(error):
                raise
        try:
            return self.infer()
        except RuntimeError:
            pass
        if refusal and not self.op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
            errors.refuse(f"{refusal}, which `{self.op}` needs")
        return NotImplemented

    def read_masks(self) -> tuple[Any, Any]:
        """Return an operator and arguments that select as many elements, but without a mask.

        Selecting by a mask has a known shape once the mask is counted, whatever it selects from.
        """
        op, args = self.op, self.args
        if op is _aten.masked_select.default:
            values, mask = torch.broadcast_tensors(*args)
            op, args = _aten.index.Tensor, (values, [mask])
        if op is not _aten.index.Tensor:
            return op, args
        indices = []
        for index in args[1]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                tensors.read(index, "selecting by a mask")
                count = int(on_host(index).count_nonzero())
                indices += [torch.empty(count, dtype=torch.int64, device="meta")] * index.ndim
            else:
                indices.append(index)
        return op, (args[0], indices)

    def infer(self) -> Any:
        op, args = self.read_masks()
        return self._each_result(shapes.infer(op, args, self.kwargs), self._fitted)

    def seed(self) -> int | None:
        """Return a seed for the random numbers that the operator will draw, if it draws any."""
        if not self.traits.random:
            return None
        generator = self.bound.get("generator") or torch.cuda.default_generators[self._device.index]
        return hash((generator.initial_seed(), generator.get_offset()))

    def compute(self, result: Any, seed: int | None) -> list[Any]:
        """Fill in the result of `shape` by the CPU kernel. Returns the tensors that got values."""
        function = EQUIVALENTS.get(self.traits.name, self.op)
        kwargs = {name: on_host(value) for name, value in self.kwargs.items()}
        try:
            with nullcontext() if seed is None else _drawing_from(seed):
                computed = function(*on_host(self.args), **kwargs)
        except RuntimeError:
            # The host may have no kernel for this operator, or none for these arguments.
            return []
        filled = self.written()
        if not all(self.traits.returned):
            for tensor, values in _paired(result, computed):
                if tensor.shape == values.shape:
                    on_host(tensor).copy_(values)
                    filled.append(tensor)
        return filled

    def compute_alone(self) -> Any:
        """Compute the result by the CPU kernel alone. The CUDA kernel would read the device."""
        kwargs = {name: on_host(value) for name, value in self.kwargs.items()}
        for name in kwargs.keys() & self.traits.written:
            kwargs[name] = torch.empty(0, dtype=kwargs[name].dtype, device="cpu")
        return self._each_result(self.op(*on_host(self.args), **kwargs), self._stored)

    def _each_result(self, result: Any, convert: Callable[[str | None, Any], Any]) -> Any:
        """Apply `convert` to each result, with the name of the argument that it aliases, if any."""
        returned = self.traits.returned
        if len(returned) > 1:
            return tuple(map(convert, returned, result))
        return convert(returned[0], result) if returned else None

    def _stored(self, name: str | None, values: Any) -> Any:
        if not isinstance(values, torch.Tensor):
            return values
        on_host(tensor := self._fitted(name, Layout.of(values))).copy_(values)
        tensors.set_real(tensor, True)
        return tensor

    def _fitted(self, name: str | None, layout: Any) -> Any:
        """Return a new tensor with this layout, or else the named `out` argument, resized."""
        if name is None:
            return shapes.filled(layout, self._empty)
        tensor = self.bound[name]
        return tensor.resize_(layout.shape) if tensor.shape != layout.shape else tensor

    def _empty(self, layout: Layout) -> Any:
        return layout.empty(self._device)

    @property
    def _device(self) -> Any:
        if not self.on_device:
            return torch.device("cpu")
        devices = (tensor.device for tensor in tensors_in(self.bound.values()) if tensor.is_cuda)
        return next(devices, None) or torch.device("cuda", torch.cuda.current_device())


def _as_tensor(number: Any, args: tuple[Any, ...]) -> Any:
    """Turn a number back into a tensor, for an argument that must be one.

    torch hands a wrapped number to Python as a plain number, and will not accept that back. A
    tensor with no dimensions works as well, provided that it promotes the other operands no
    further.
    """
    dtype = torch.uint64 if type(number) is int and number >= 1 << 63 else _NUMBERS[type(number)]
    tensor = torch.tensor(number, dtype=dtype, device="cpu")
    operands = [t for t in args if isinstance(t, torch.Tensor)]
    # A condition or a mask comes first, and takes no part in promotion.
    other = operands[-1] if operands else number
    wanted = torch.result_type(other, number)
    exact = dtype != torch.uint64 and operands and torch.result_type(other, tensor) == wanted
    return tensor if exact else tensor.to(wanted)


def _paired(result: Any, computed: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(result, torch.Tensor) and isinstance(computed, torch.Tensor):
        yield result, computed
    elif isinstance(result, list | tuple) and isinstance(computed, list | tuple):
        for pair in zip(result, computed, strict=False):
            yield from _paired(*pair)


@contextmanager
def _drawing_from(seed: int) -> Iterator[None]:
    """Seed the global CPU generator for a while, since many operators take no generator."""
    host = torch.default_generator
    with _borrowing:
        saved = host.get_state()
        host.manual_seed(seed)
        try:
            yield
        finally:
            host.set_state(saved)
