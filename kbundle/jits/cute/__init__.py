"""CuTe DSL, with what lies between its tracer and its launches brought to kbundle's `Answers`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers

NAME = "cute"
"""Its row of the table."""


def install(answers: "Answers", cache: str | None) -> None:
    from kbundle.hooks.watching import after_import
    from kbundle.jits.cute import compiling, launching, shortcuts

    compiling.install(answers, is_replay=cache is not None)
    launching.install()
    shortcuts.install(answers)
    # TVM FFI is optional.
    for hook in (launching.install_ffi, shortcuts.install_ffi):
        after_import("cutlass.cutlass_dsl.tvm_ffi_provider", hook)
