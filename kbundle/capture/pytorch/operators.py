"""Runs each operator: on the host if it is small and its inputs are real, else for its shape alone.

Work on real host tensors is the program's own, and runs as it is, whatever its size.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kbundle.capture.pytorch import composites, distributed, errors, generators, memory, shapes
from kbundle.capture.pytorch.errors import refuse
from kbundle.capture.pytorch.placement import HOST, is_faking, names_cuda, placed, placement
from kbundle.capture.pytorch.threads import seeing_calls, seeing_operators
from kbundle.capture.pytorch.traits import Traits, has_python_body, traits_of

MAX_FLOATS = 1 << 18
MAX_INTEGERS = 1 << 20
"""Elements in any tensor of an operation that is computed. Integers are cheap, and get read."""

_aten = torch.ops.aten
_Key = torch._C.DispatchKey
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_SCATTERS = {
    _aten.index_put_.default: "values",
    _aten._index_put_impl_.default: "values",
    _aten.index_copy_.default: "source",
    _aten.scatter_.src: "src",
}
"""These overwrite some elements and read none. The name is of the argument that they write."""


class OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports Dynamo, and Triton with it.
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_faking():
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented
        if not isinstance(op, torch._ops.OpOverload):
            refuse(f"run the higher-order operator `{op.name()}`")
        traits = traits_of(op)
        if traits.composite:
            with seeing_operators():
                return composites.decompose(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            call = _Call.of(op, traits, args, kwargs)
            if not traits.custom or not has_python_body(op, call.backend):
                return call.run()
        keys = torch._C.DispatchKeySet(getattr(_Key, call.backend))
        with seeing_operators(), seeing_calls():
            return placed(None, _redispatch, op, keys, args, kwargs)


def _redispatch(op: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._handle.redispatch_boxed(keys, *args, **kwargs)


@dataclass
class _Call:
    op: Any
    traits: Traits
    args: Any
    kwargs: dict[str, Any]
    """With the host in place of "cuda"."""
    tensors: list[Any]
    from_cuda: bool
    cuda: bool
    """Whether new results are on "cuda"."""

    @classmethod
    def of(cls, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> "_Call":
        tensors = list(memory.tensors_in((*args, *kwargs.values())))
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
        placement.latest = cuda
        return cls(op, traits, args, kwargs, tensors, from_cuda, cuda)

    @property
    def backend(self) -> str:
        return "CUDA" if self.cuda else "CPU"

    def run(self) -> Any:
        traits = self.traits
        if self.op.namespace == "c10d":
            return distributed.run_collective(self.op, self.args, self.kwargs)
        if traits.view:
            return self._view()
        if self._is_meta():
            return self.op(*self.args, **self.kwargs)
        bound = traits.bind(self.args, self.kwargs)
        real = all(map(memory.is_real, traits.inputs(bound)))
        if real and not self.cuda and not self.from_cuda:
            return self._compute(bound)
        self._check_devices()
        if traits.custom and not any(map(_has_tensors, self.op._schema.arguments)):
            return self.op(*self.args, **self.kwargs)
        if real and not traits.empty and not traits.custom and self._is_small():
            try:
                return self._compute(bound)
            except NotImplementedError:
                pass  # It has no host kernel, or none for this dtype.
        if not real and (special := self._special(bound)) is not NotImplemented:
            return special
        if not real and errors.reads_zeros and self._is_small_logic():
            with suppress(RuntimeError, IndexError):
                return self._compute_from_zeros(bound)
        return self._make_up(bound)

    def _is_meta(self) -> bool:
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
        if self.from_cuda and self.traits.one_device and placement.call is not None:
            for tensor in self.tensors:
                if tensor.ndim and tensor.numel() and not memory.is_cuda(tensor):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, cuda:0 and cpu! (in {self.op})"
                    )

    def _is_small(self) -> bool:
        if self.traits.data_dependent and self.op is not _aten.index.Tensor:
            return True
        read = self.traits.inputs(self.traits.bind(self.args, self.kwargs))
        if not all(_fits(tensor.shape, tensor.dtype) for tensor in (*read, *self._written())):
            return False
        if self.traits.pointwise and len({t.shape for t in self.tensors if t.ndim}) < 2:
            return True
        try:
            result = shapes.infer(self.op, self.args, self.kwargs)
        except Exception:
            # The host's kernel does without a meta function, and has the better message.
            return True
        return all(_fits(layout.shape, layout.dtype) for layout in shapes.layouts_in(result))

    def _is_small_logic(self) -> bool:
        """Whether it is small and gives only integers and booleans."""
        traits = self.traits
        if traits.custom or traits.random or not traits.returned:
            return False
        try:
            results = list(shapes.layouts_in(shapes.infer(self.op, self.args, self.kwargs)))
        except Exception:
            return False
        whole = all(not _is_inexact(result.dtype) for result in results)
        return whole and self._is_small()

    def _compute_from_zeros(self, bound: dict[str, Any]) -> Any:
        """Conditions follow from the zeros. If all were false, `while not done` would never end."""
        for tensor in self.tensors:
            memory.read(tensor, self.traits.name)
        result = self._compute(bound)
        for tensor in memory.tensors_in([result]):
            memory.set_real(tensor, False)
            memory.ensure_block(tensor).stale = False
        return result

    def _written(self) -> list[Any]:
        return list(self.traits.outputs(self.traits.bind(self.args, self.kwargs)))

    def _compute(self, bound: dict[str, Any]) -> Any:
        if self.cuda and self.traits.random and bound.get("generator") is None:
            with generators.drawing_from_cuda():
                result = self.op(*self.args, **self.kwargs)
        else:
            result = self.op(*self.args, **self.kwargs)
        for tensor in self.traits.outputs(bound):
            memory.note_resize(memory.storage_of(tensor))
            memory.set_real(tensor, True)
        if self.cuda and not (self.traits.written and all(self.traits.returned)):
            for tensor in memory.tensors_in([result]):
                if (storage := memory.storage_of(tensor)) is None:
                    refuse(f'put a tensor of layout {tensor.layout} on "cuda"')
                if not memory.block_in(storage):
                    memory.attach(storage, cuda=True, real=True)
        return result

    def _special(self, bound: dict[str, Any]) -> Any:
        """Operators for which made-up inputs do not spoil the whole result."""
        op = self.op
        if op is _aten._is_all_true.default:
            # Only assertions call it, and a program that works passes them.
            passed = torch.tensor(True)
            memory.attach(memory.storage_of(passed), cuda=self.cuda, real=True)
            return passed
        if op is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            # Gradients count as finite, so that a GradScaler takes its step.
            for gradient in bound["self"]:
                memory.set_real(gradient, False)
            return None
        if op in _SCATTERS and not bound.get("accumulate"):
            return self._scatter(bound, _SCATTERS[op])
        return NotImplemented

    def _scatter(self, bound: dict[str, Any], source: str) -> Any:
        target, *others = self.tensors
        if not all(map(memory.is_real, others)) or not _fits(target.shape, target.dtype):
            return NotImplemented
        real = torch.from_numpy(memory.real_elements(target))
        self.op(**bound | {"self": real, source: torch.ones_like(bound[source], dtype=torch.bool)})
        self.op(**bound)
        memory.set_real(target, real.numpy())
        return target

    def _make_up(self, bound: dict[str, Any]) -> Any:
        traits = self.traits
        result = None
        if traits.returned:
            op, args = _without_masks(self.op, self.args)
            try:
                result = shapes.infer(op, args, self.kwargs)
            except (NotImplementedError, RuntimeError) as error:
                if traits.data_dependent:
                    return self._read_and_compute(bound)
                if not _lacks_meta_function(error):
                    raise
                if not all(traits.returned) or traits.unread:
                    refuse(f"run `{self.op}`, which has no meta function to give its shape")
        results = [result] * len(traits.returned) if result is None else result
        if result is not None and len(traits.returned) == 1:
            results = [result]
        finished = (
            [
                shapes.made_up(item, cuda=self.cuda) if name is None else _fitted(bound[name], item)
                for name, item in zip(traits.returned, results, strict=True)
            ]
            if traits.returned
            else []
        )
        for tensor in traits.outputs(bound):
            memory.set_real(tensor, False)
        return tuple(finished) if len(finished) > 1 else next(iter(finished), None)

    def _read_and_compute(self, bound: dict[str, Any]) -> Any:
        scalar = self.op is _aten._local_scalar_dense.default
        for tensor in self.traits.inputs(bound):
            memory.read(tensor, "`item` or `bool`" if scalar else f"`{self.traits.name}`")
        return self._compute(bound)


def _fits(shape: Any, dtype: Any) -> bool:
    return bool(math.prod(shape) <= (MAX_FLOATS if _is_inexact(dtype) else MAX_INTEGERS))


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def _has_tensors(argument: Any) -> bool:
    return "Tensor" in str(argument.type) or argument.name == "device"


def _lacks_meta_function(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or "fake impl" in str(error)


def _without_masks(op: Any, args: Any) -> tuple[Any, Any]:
    """Selecting by a mask has a known shape if the mask is real, whatever it selects from."""
    if op is _aten.masked_select.default:
        values, mask = torch.broadcast_tensors(*args)
        op, args = _aten.index.Tensor, (values, [mask])
    if op is not _aten.index.Tensor:
        return op, args
    indices = []
    for index in args[1]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            memory.read(index, "selecting by a mask")
            count = int(index.count_nonzero())
            indices += [torch.empty(count, dtype=torch.int64, device="meta")] * index.ndim
        else:
            indices.append(index)
    return op, (args[0], indices)


def _fitted(tensor: Any, layout: Any) -> Any:
    """An `out` argument takes the result's shape."""
    if isinstance(layout, shapes.Layout) and tensor.shape != layout.shape:
        tensor.set_(layout.made_up(cuda=memory.is_cuda(tensor)))
    return tensor


def _resize(tensor: Any, shape: Any, **options: Any) -> Any:
    storage = memory.storage_of(tensor)
    needed = (tensor.storage_offset() + math.prod(shape)) * tensor.element_size()
    if needed > storage.nbytes() and not (storage.resizable() and _fits(shape, tensor.dtype)):
        tensor.set_(memory.made_up_storage(needed, cuda=memory.is_cuda(tensor)))
    tensor.resize_(shape, **options)
    memory.note_resize(storage)
    return tensor
