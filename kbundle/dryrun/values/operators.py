"""Wraps each of torch's operator kernels, below the level at which torch dispatches.

A dispatch mode would not work: torch suspends its modes while it compiles, and would then fold
garbage into kernels. The CPU kernels are wrapped only once a made-up value first reaches the host.
"""

import re
import threading
import warnings
from functools import cached_property, partial
from typing import Any

import torch

from kbundle.dryrun.libraries import core
from kbundle.dryrun.traits import Traits, traits_of
from kbundle.dryrun.values import blocks, rules
from kbundle.dryrun.values.operation import Operation
from kbundle.hooks.watching import after_import

_NOT_WRAPPED = re.compile(
    r"(as_strided|view|view_as_\w+|unfold|_reshape_alias|set_|is_set_to|record_stream"
    r"|_cudnn_rnn_flatten_weight|_nested_\w+|\w*(sparse|quantize|mkldnn)\w*)(\.\w+)?"
)
"""Matches the operators that are not wrapped. They touch no values, or touch them only through
other operators, or return tensors of other layouts."""
_COMPOSITES = (
    "copy_",
    "convolution",
    "convolution_backward",
    "_is_all_true",
    "_is_any_true",
    "_linalg_check_errors",
)
"""Composite operators that are wrapped too. They have no kernel specific to one device, but do more
than the operators that they call."""


class _State(threading.local):
    in_operator = False


_state = _State()
_library = torch.library.Library("aten", "IMPL")


class _Kernel:
    def __init__(self, name: str, key: str) -> None:
        self._name, self._on_device = name, key == "CUDA"
        self._stock = torch.library.get_kernel(f"aten::{name}", key)

    @cached_property
    def _operator(self) -> tuple[Any, Traits]:
        packet, _, overload = self._name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        return op, traits_of(op)

    def __call__(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, traits = self._operator
        with torch._C.DisableTorchFunction():
            stock = partial(self._stock.call_boxed, keys)
            operation = Operation(op, traits, args, kwargs, stock, self._on_device)
            if _state.in_operator:
                return operation.run_inside_another()
            _state.in_operator = True
            core.enter_operator()
            try:
                return rules.run(operation)
            finally:
                core.leave_operator()
                _state.in_operator = False


def install() -> None:
    _wrap("CUDA")
    blocks.on_reaching_host.append(partial(_wrap, "CPU"))
    after_import("torch._dynamo", _hide_from_dynamo)


def _wrap(key: str) -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    own = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    taken = set(torch.library._impls)
    with warnings.catch_warnings(action="ignore"):
        for name in dict.fromkeys([*own, *_COMPOSITES]):
            if not _NOT_WRAPPED.fullmatch(name):
                _library.impl(name, _Kernel(name, key), key, with_keyset=True, allow_override=True)
    # Otherwise torch would tell a program that overrides an operator that it is not the first.
    torch.library._impls.intersection_update(taken)


def _hide_from_dynamo() -> None:
    """Stop Dynamo from trying to compile the wrappers, as it would between two graphs."""
    _Kernel.__call__ = torch.compiler.disable(_Kernel.__call__)  # type: ignore[method-assign]
