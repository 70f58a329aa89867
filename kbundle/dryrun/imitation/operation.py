"""Runs one operator: on the host if it is small and its inputs are real, else for its shape alone.

Work on real host tensors is the program's own, and runs as it is, whatever its size.
"""

import math
from contextlib import suppress
from typing import Any

import torch

from kbundle.dryrun import errors, shapes
from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation import distributed, generators, layouts, memory
from kbundle.dryrun.imitation.kernels import wants_one_device
from kbundle.dryrun.imitation.lifting import is_lifted
from kbundle.dryrun.imitation.placement import HOST, names_cuda, placement
from kbundle.dryrun.traits import SCATTERS, Traits, tensors_in
from kbundle.dryrun.validity import is_inexact, is_small

_aten = torch.ops.aten
_SELECTIONS = (_aten.index.Tensor, _aten.masked_select.default)


class Operation:
    """One call of an operator that is not made of others."""

    def __init__(self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = list(tensors_in((*args, *kwargs.values())))
        cuda = from_cuda = any(map(memory.is_cuda, tensors))
        device = traits.bind(args, kwargs).get("device") if "device" in traits.arguments else None
        if device is not None and device.type != "cpu":
            if cuda := names_cuda(device):
                kwargs = kwargs | {"device": HOST}
        elif device is not None or not tensors:
            if placement.call is not None:
                cuda = placement.call
            elif not tensors:
                cuda = placement.latest and torch._C._current_graph_task_id() >= 0
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        self.op, self.traits, self.args, self.tensors = op, traits, args, tensors
        self.kwargs, self.bound = kwargs, traits.bind(args, kwargs)
        """With the host in place of "cuda". `bound` has all the arguments, by name."""
        self.from_cuda, self.cuda, placement.latest = from_cuda, cuda, cuda
        """Whether any input is on "cuda", and whether new results are."""

    def run(self) -> Any:
        traits = self.traits
        if self.op.namespace == "c10d":
            return distributed.run_collective(self.op, self.args, self.kwargs)
        if traits.view:
            return self._view()
        if self.is_meta():
            return self.op(*self.args, **self.kwargs)
        real = all(map(memory.is_real, traits.inputs(self.bound)))
        if real and not self.cuda and not self.from_cuda:
            return self._compute()
        self._check_devices()
        if traits.custom and not any(map(_has_tensors, self.op._schema.arguments)):
            return self.op(*self.args, **self.kwargs)
        if real and self.op is _aten.histc.default and not is_inexact(self.args[0].dtype):
            # The host has it for floats only.
            counted, *rest = self.args
            counts = self.op(counted.double(), *rest, **self.kwargs).to(counted.dtype)
            memory.attach(memory.storage_of(counts), cuda=True, real=True)
            return counts
        if real and not traits.empty and not traits.custom and self._is_small():
            # It may have no host kernel, or none for this dtype.
            with suppress(NotImplementedError):
                return self._compute()
        if not real and (special := self._special()) is not NotImplemented:
            return special
        zeros = errors.reads_zeros and not is_lifted()
        if not real and zeros and self._is_logic() and self._is_small():
            with suppress(RuntimeError, IndexError):
                return self._compute_from_zeros()
        return self._read_and_compute() if self._needs_values() else self._make_up()

    def is_meta(self) -> bool:
        device = self.kwargs.get("device")
        if device is not None and (device.type == "meta" or self.traits.unread):
            return bool(device.type == "meta")
        return any(tensor.is_meta for tensor in self.tensors)

    def _view(self) -> Any:
        if self.op is _aten.resize_.default and memory.block_of(self.args[0]):
            return _resize(*self.args, **self.kwargs)
        result = self.op(*self.args, **self.kwargs)
        if self.traits.written:
            storage = memory.storage_of(result)
            if self.op is _aten.set_.default and self.from_cuda:
                memory.attach(storage, cuda=True, real=True)
            memory.note_resize(storage)
        return result

    def _check_devices(self) -> None:
        if self.from_cuda and wants_one_device(self.traits) and placement.call is not None:
            for tensor in self.tensors:
                if tensor.ndim and tensor.numel() and not memory.is_cuda(tensor):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, cuda:0 and cpu! (in {self.op})"
                    )

    def _is_small(self) -> bool:
        traits = self.traits
        touched = (*traits.inputs(self.bound), *traits.outputs(self.bound))
        if not all(is_small(tensor.shape, tensor.dtype) for tensor in touched):
            return False
        if traits.pointwise and len({tensor.shape for tensor in self.tensors if tensor.ndim}) < 2:
            return True
        # If the meta function objects, so will the host's kernel, which has the better message.
        return all(is_small(result.shape, result.dtype) for result in self._inferred() or ())

    def _is_logic(self) -> bool:
        """Whether it gives only integers and booleans, and by no chance."""
        if self.traits.custom or self.traits.random or not (results := self._inferred()):
            return False
        return not any(is_inexact(result.dtype) for result in results)

    def _compute_from_zeros(self) -> Any:
        """Conditions follow from the zeros. If all were false, `while not done` would never end."""
        for tensor in self.tensors:
            memory.read(tensor, self.traits.name)
        result = self._compute()
        for tensor in tensors_in([result]):
            memory.set_real(tensor, False)
            memory.ensure_block(tensor).stale = False
        return result

    def _compute(self) -> Any:
        if self.cuda and self.traits.random and self.bound.get("generator") is None:
            with generators.drawing_from_cuda():
                result = self.op(*self.args, **self.kwargs)
        else:
            result = self.op(*self.args, **self.kwargs)
        for tensor in self.traits.outputs(self.bound):
            memory.note_resize(memory.storage_of(tensor))
            memory.set_real(tensor, True)
        if self.cuda and not (self.traits.written and all(self.traits.returned)):
            for tensor in tensors_in([result]):
                if (storage := memory.storage_of(tensor)) is None:
                    refuse(f'put a tensor of layout {tensor.layout} on "cuda"')
                if not memory.block_in(storage):
                    memory.attach(storage, cuda=True, real=True)
        return result

    def _special(self) -> Any:
        """Operators with their own rule for made-up inputs. NotImplemented for the usual."""
        op = self.op
        if op is _aten._is_all_true.default:
            # Only assertions call it, and a program that works passes them.
            passed = torch.tensor(True)
            memory.attach(memory.storage_of(passed), cuda=self.cuda, real=True)
            return passed
        if op is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            # Gradients count as finite, so that a GradScaler takes its step.
            for gradient in self.bound["self"]:
                memory.set_real(gradient, False)
            return None
        if op in SCATTERS and not self.bound.get("accumulate"):
            return self._scatter(SCATTERS[op])
        return NotImplemented

    def _scatter(self, source: str) -> Any:
        target, *others = self.tensors
        if not all(map(memory.is_real, others)) or not is_small(target.shape, target.dtype):
            return NotImplemented
        real = torch.from_numpy(memory.real_elements(target))
        written = torch.ones_like(self.bound[source], dtype=torch.bool)
        self.op(**self.bound | {"self": real, source: written})
        self.op(**self.bound)
        memory.set_real(target, real.numpy())
        return target

    def _make_up(self) -> Any:
        traits = self.traits
        results = [
            layouts.made_up(layout, cuda=self.cuda) if name is None else self._fitted(name, layout)
            for name, layout in zip(traits.returned, self._result_layouts(), strict=True)
        ]
        for tensor in traits.outputs(self.bound):
            memory.set_real(tensor, False)
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _result_layouts(self) -> Any:
        """One for each result. An in-place operator does without, if it has no meta function."""
        returned = self.traits.returned
        if not returned:
            return []
        op, args = shapes.without_masks(self.op, self.args, _count)
        try:
            result = layouts.infer(op, args, self.kwargs)
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and "fake impl" not in str(error):
                raise
            if not all(returned) or self.kwargs.keys() & self.traits.written:
                refuse(f"run `{self.op}`, which has no meta function to give its shape")
            return [None] * len(returned)
        return result if len(returned) > 1 else [result]

    def _fitted(self, name: str, layout: Any) -> Any:
        """An `out` argument takes the result's shape."""
        tensor = self.bound[name]
        if isinstance(layout, shapes.Layout) and tensor.shape != layout.shape:
            tensor.set_(layouts.made_up(layout, cuda=memory.is_cuda(tensor)))
        return tensor

    def _needs_values(self) -> bool:
        if not self.traits.data_dependent or self.op in _SELECTIONS:
            return False
        return self._inferred() is None

    def _inferred(self) -> list[shapes.Layout] | None:
        """The results, or None if there is no meta function or it objects."""
        try:
            return list(shapes.layouts_in(shapes.infer(self.op, self.args, self.kwargs)))
        except Exception:
            return None

    def _read_and_compute(self) -> Any:
        scalar = self.op is _aten._local_scalar_dense.default
        for tensor in self.traits.inputs(self.bound):
            memory.read(tensor, "`item` or `bool`" if scalar else f"`{self.traits.name}`")
        return self._compute()


def _has_tensors(argument: Any) -> bool:
    return "Tensor" in str(argument.type) or argument.name == "device"


def _count(mask: Any) -> int:
    memory.read(mask, "selecting by a mask")
    return int(mask.count_nonzero())


def _resize(tensor: Any, shape: Any, **options: Any) -> Any:
    storage = memory.storage_of(tensor)
    needed = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
    if needed > storage.nbytes() and not (storage.resizable() and is_small(shape, tensor.dtype)):
        tensor.set_(memory.made_up_storage(needed, cuda=memory.is_cuda(tensor)))
    tensor.resize_(shape, **options)
    memory.note_resize(storage)
    return tensor
