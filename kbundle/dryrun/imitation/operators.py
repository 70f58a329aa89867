"""Sees each operator, below autograd. A custom one's Python body runs, inside the dry run."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation import autocast, composites, overrides
from kbundle.dryrun.imitation.kernels import has_autocast_rule, has_python_body, is_composite
from kbundle.dryrun.imitation.operation import Operation
from kbundle.dryrun.imitation.placement import is_faking
from kbundle.dryrun.imitation.threads import seeing_operators
from kbundle.dryrun.traits import traits_of

_NO_DISPATCH = torch.Tensor.__torch_dispatch__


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
            if op.name().startswith("auto_functionalized"):
                # It only copies what a custom op mutates, and calls that.
                with seeing_operators():
                    dense = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
                    return dense(*args, **kwargs)
            refuse(f"run the higher-order operator `{op.name()}`")
        traits = traits_of(op)
        if is_composite(op) and not composites.is_overridden(op, args, kwargs):
            with seeing_operators(), _autocast_inside(op):
                return composites.decompose(op, args, kwargs)
        with torch._C.DisableTorchFunction():
            operation = Operation(op, traits, args, kwargs)
            backend = "CUDA" if operation.cuda else "CPU"
            # The bodies of `prims` are Python too, and ask their tensors for a device.
            if op.namespace != "aten":
                in_python = has_python_body(op, backend) and not overrides.is_declined(op)
            else:
                in_python = operation.cuda and overrides.applies(op)
            if not in_python or operation.is_meta():
                return operation.run()
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, backend))
        with seeing_operators(), _autocast_inside(op):
            return overrides.run_body(op, keys, args, kwargs)


def _autocast_inside(op: Any) -> Any:
    return nullcontext() if has_autocast_rule(op) else autocast.as_the_caller_had_it()
