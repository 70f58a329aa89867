"""Hides the differences between the supported releases of CuTe DSL."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cutlass
from cutlass.base_dsl import common
from cutlass.base_dsl.dsl import BaseDSL

from kbundle.hooks.patching import patch
from kbundle.system.versions import release

try:
    from cutlass.base_dsl.dsl_lock import dsl_lock
except ImportError:  # Before 4.9, the DSL has no lock around its state.
    dsl_lock = threading.RLock()

lock: AbstractContextManager[object] = dsl_lock


def install() -> None:
    """Keep each function's code before tracing replaces it, for shortcuts to check.

    From 4.7 on, CuTe DSL does this itself.
    """

    def replace_code(function: Any) -> None:
        vars(function).setdefault("_original_code", function.__code__)
        stock(function)

    if release(cutlass.__version__) < (4, 7):
        stock = BaseDSL._preprocess_and_replace_code
        patch(BaseDSL, _preprocess_and_replace_code=staticmethod(replace_code))


def using_options(options: Any) -> AbstractContextManager[object]:
    """Make these the current options. Before 4.9, only the DSL's own object holds them."""
    activate = getattr(common, "active_compile_options", nullcontext)
    return activate(options)


def converts_arguments(compiled: Any) -> bool:
    """Whether Python changes a call's arguments on their way to TVM FFI."""
    arguments = compiled.execution_args
    if hasattr(arguments, "args_require_tvm_ffi_conversion"):
        return bool(arguments.args_require_tvm_ffi_conversion)
    # Before 4.9, only addresses are converted. A release with neither attribute may convert any.
    return bool(getattr(arguments, "has_pointer_address_arg_specs", True))
