"""Decides which results are real: only a small operation on real inputs is computed.

Other results are made up. The exception is work on real host tensors, which is the program's own
and runs unchanged, whatever its size.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kbundle.dryrun import errors
from kbundle.dryrun.libraries import core
from kbundle.dryrun.traits import SCATTERS, tensors_in
from kbundle.dryrun.validity import is_inexact, is_small
from kbundle.dryrun.values import pointers, tensors
from kbundle.dryrun.values.operation import Operation
from kbundle.dryrun.values.tensors import is_real, on_host, set_real


def run(operation: Operation) -> Any:
    name = operation.traits.name
    if operation.on_device:
        pointers.note_operands(operation.operands(), on_device=True)
    if name in _ALWAYS:
        return _ALWAYS[name](operation)
    if operation.traits.view:
        return operation.stock()
    # Work captured into a graph is not run now, and its inputs may differ by the time it is.
    real = all(map(is_real, operation.inputs())) and not _is_captured(operation)
    if not (real or operation.on_device):
        pointers.note_operands(operation.operands(), on_device=False)
    own_rule = None if real else _IF_MADE_UP.get(name)
    if own_rule and (result := own_rule(operation)) is not NotImplemented:
        return result
    if not operation.on_device:
        return _on_host(operation, real)
    if operation.needs_values:
        return _read_and_compute(operation)
    seed = operation.seed() if real else None
    if (result := operation.shape()) is NotImplemented:
        return _read_and_compute(operation)
    outputs = operation.outputs(result)
    computable = not operation.traits.empty and _are_small([*outputs, *operation.inputs()])
    if real and computable:
        filled = operation.compute(result, seed)
        for tensor in outputs:
            set_real(tensor, any(tensor is other for other in filled))
    elif computable and _follows_from_zeros(operation, outputs):
        _compute_from_zeros(operation, outputs, lambda: operation.compute(result, None))
    else:
        _make_up(outputs)
    return result


def _on_host(operation: Operation, real: bool) -> Any:
    if real:
        result = operation.stock()
        for tensor in operation.written():
            set_real(tensor, True)
        return result
    if operation.needs_values:
        _read(operation)
        return operation.stock()
    operation.read_masks()
    # A tensor that is updated in place ends up made up anyway, and may be far larger than the
    # update, so it is not cleared.
    updated = operation.written()
    for tensor in operation.inputs():
        if _follows_from_zeros(operation, updated) or not any(tensor is t for t in updated):
            tensors.clear(tensor)
    try:
        result, ran = operation.stock(), True
    except (RuntimeError, IndexError):
        # Zeros may be invalid input, for example as probabilities.
        result, ran = operation.infer(), False
    outputs = operation.outputs(result)
    for tensor in outputs:
        if ran and _follows_from_zeros(operation, outputs):
            tensors.set_derived(tensor)
        else:
            set_real(tensor, False)
    return result


def _is_captured(operation: Operation) -> bool:
    return operation.on_device and bool(core.capture.value)


def _are_small(items: Iterable[Any]) -> bool:
    return all(is_small(tensor.shape, tensor.dtype) for tensor in items)


def _make_up(outputs: Iterable[Any]) -> None:
    for tensor in outputs:
        set_real(tensor, False)


def _follows_from_zeros(operation: Operation, outputs: list[Any]) -> bool:
    """Whether to compute these outputs from zeros, in place of the inputs' made-up values.

    This applies to booleans and integers. If every condition were false, `while not done` would
    never end.
    """
    if not errors.reads_zeros or operation.traits.random or _is_captured(operation):
        return False
    return bool(outputs) and not any(is_inexact(tensor.dtype) for tensor in outputs)


def _compute_from_zeros(
    operation: Operation, outputs: list[Any], compute: Callable[[], object]
) -> None:
    for tensor in outputs:
        tensors.clear(tensor)
    try:
        with tensors.as_zeros(operation.inputs()):
            compute()
    except IndexError:
        _make_up(outputs)
    else:
        for tensor in outputs:
            tensors.set_derived(tensor)


def _read(operation: Operation) -> None:
    name = operation.traits.name
    for tensor in operation.inputs():
        tensors.read(tensor, "`item` or `bool`" if name == "_local_scalar_dense" else f"`{name}`")


def _read_and_compute(operation: Operation) -> Any:
    _read(operation)
    return operation.compute_alone()


def _copy(operation: Operation) -> Any:
    """Carry out `copy_` without torch's CUDA kernel, which converts large tensors on the host."""
    target, source = operation.args[:2]
    real = is_real(source) and not _is_captured(operation)
    if not operation.on_device and real:
        return _on_host(operation, real)
    source = source.expand_as(target)
    small = _are_small([target, source])
    if small and real:
        on_host(target).copy_(on_host(source))
        set_real(target, True)
    elif small and _follows_from_zeros(operation, [target]):
        _compute_from_zeros(operation, [target], lambda: on_host(target).copy_(on_host(source)))
    else:
        set_real(target, False)
        if small and not target.is_cuda:
            # C++ code may read the tensor without going through an operator.
            tensors.clear(target)
    return target


def _resize(operation: Operation) -> Any:
    """Carry out `resize_`. A storage that grows moves, and its real values must move with it."""
    tensor = operation.args[0]
    address, count = tensor.data_ptr(), tensor.numel()
    kept = None
    if operation.on_device and count and tensor.is_contiguous() and is_real(tensor):
        kept = on_host(tensor).flatten().clone()
    made_up_on_host = not operation.on_device and not is_real(tensor)
    operation.stock()
    if tensor.data_ptr() != address and (operation.on_device or made_up_on_host):
        set_real(tensor, False)
        if kept is not None and _are_small([tensor]):
            # The rest is padding, which torch's collectives of objects read and throw away.
            on_host(whole := tensor.as_strided([tensor.numel()], [1])).zero_()[:count] = kept
            set_real(whole, True)
    return tensor


def _assume(answer: bool) -> Callable[[Operation], Any]:
    """Return a rule that gives `answer`. Only assertions ask, and a working program passes them."""

    def assume(operation: Operation) -> Any:
        result = torch.empty((), dtype=torch.bool, device=operation.args[0].device)
        on_host(result).fill_(answer)
        set_real(result, True)
        return result

    return assume


def _unscale(operation: Operation) -> None:
    """Unscale made-up gradients. They count as finite, so that a GradScaler takes its step."""
    _make_up(operation.args[0])


def _concatenate(operation: Operation) -> Any:
    """Carry out `cat` so that its real parts stay real.

    `SyncBatchNorm` needs this for the counts that it packs with its statistics.
    """
    parts = [part for part in operation.args[0] if part.numel()]
    if operation.kwargs.get("out") is not None or _is_captured(operation):
        return NotImplemented
    if not (operation.on_device and any(map(is_real, parts))):
        return NotImplemented
    if _are_small([result := operation.stock()]):
        with tensors.as_zeros(parts):
            operation.compute(result, None)
        flags = [torch.from_numpy(tensors.real_elements(part)) for part in parts]
        tensors.set_derived(result, torch.cat(flags, *operation.args[1:]).numpy())
    return result


def _scatter(operation: Operation) -> Any:
    """Write real values into a made-up tensor, and mark just those elements as real.

    This is possible because the operators in `SCATTERS` read none of the target's elements.
    """
    target, *others = tensors_in(operation.args)
    name = SCATTERS.get(operation.op)
    plain = name and not operation.bound.get("accumulate") and not _is_captured(operation)
    if not (name and plain and all(map(is_real, others)) and _are_small([target])):
        return NotImplemented
    bound = {key: on_host(value) for key, value in operation.bound.items()}
    real = torch.from_numpy(tensors.real_elements(target))
    operation.op(**bound | {"self": real, name: torch.ones_like(bound[name], dtype=torch.bool)})
    operation.op(**bound)
    set_real(target, real.numpy())
    return target


_ALWAYS: dict[str, Callable[[Operation], Any]] = {"copy_": _copy, "resize_": _resize}
_IF_MADE_UP: dict[str, Callable[[Operation], Any]] = {
    "_is_all_true": _assume(True),
    "_is_any_true": _assume(False),
    "_linalg_check_errors": lambda operation: None,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "cat": _concatenate,
    **{op.overloadpacket.__name__: _scatter for op in SCATTERS},
}
"""Special rules for made-up inputs. A rule may return NotImplemented to get the usual one."""
