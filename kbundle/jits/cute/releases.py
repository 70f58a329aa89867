"""All that differs between the supported releases of CuTe DSL, as far as kbundle depends on it."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from cutlass.base_dsl import common

try:
    from cutlass.base_dsl.dsl_lock import dsl_lock
except ImportError:  # Before 4.9, it has no lock around its state.
    dsl_lock = threading.RLock()

lock: AbstractContextManager[object] = dsl_lock


def using_options(options: Any) -> AbstractContextManager[object]:
    """Makes these the current options. Before 4.9, only the DSL's own object holds them."""
    activate = getattr(common, "active_compile_options", nullcontext)
    return activate(options)


def converts_arguments(compiled: Any) -> bool:
    """Whether Python changes a call's arguments on their way to TVM FFI."""
    arguments = compiled.execution_args
    if hasattr(arguments, "args_require_tvm_ffi_conversion"):
        return bool(arguments.args_require_tvm_ffi_conversion)
    return bool(arguments.has_pointer_address_arg_specs)  # Before 4.9, it converts only those.
