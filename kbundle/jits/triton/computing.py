"""Hands a dry run's launches to the interpreter. Import this only over the stand-in libraries."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kbundle.dryrun.computing.ir import NotComputable
from kbundle.dryrun.values.computed import Computer
from kbundle.jits.triton.front_end import PINNED_OPTIONS, inlined_ir
from kbundle.model.specializations import nested

_GENERATED = "torch._inductor.runtime.compile_tasks"


def launch(
    kernel: Any, grid: Sequence[Any], args: Sequence[Any], drop: Callable[[], object]
) -> None:
    """Call `drop`, which launches this `CompiledKernel`, and compute the launch if it is small."""
    if (known := vars(kernel).get("_kbundle_computer")) is None:
        known = vars(kernel)["_kbundle_computer"] = _computer_for(kernel)
    computer, paths = known
    if computer is None or any(path[0] >= len(args) for path in paths[-1:]):
        drop()
        return
    arguments = []
    for path in paths:
        value = args[path[0]]
        for index in path[1:]:
            value = value[index]
        arguments.append(value)
    computer.launch([max(operator.index(extent), 0) for extent in grid], arguments, drop)


def _computer_for(kernel: Any) -> tuple[Computer | None, list[tuple[int, ...]]]:
    """Return a kernel's `Computer`, and the path of each IR parameter among a call's arguments."""
    function = getattr(src := kernel.src, "fn", None)
    # In `check`, Inductor's launcher bypasses kbundle, and `replay` must compute the same values.
    if function is None or function.fn.__module__.startswith(_GENERATED):
        return None, []
    kinds = nested([src.signature.get(name, "constexpr") for name in function.arg_names])
    paths = [
        path
        for path, kind in kinds
        if kind != "constexpr"
        and not any(path[:length] in src.constants for length in range(1, len(path) + 1))
    ]
    return Computer(partial(_ir, src, kernel.metadata)), paths


def _ir(src: Any, metadata: Any) -> str:
    """Return a kernel's IR from Triton's front end.

    A bundle holds no IR, so using the front end gives the same in `replay` and in `check`.
    """
    if src.fn.is_gluon() or "tl.dot(" in src.fn.src:
        raise NotComputable("it uses Gluon or `tl.dot`, so its IR would take too long to make")
    layout = {"num_warps": metadata.num_warps, "num_ctas": metadata.num_ctas}
    return inlined_ir(src, metadata.target, PINNED_OPTIONS | layout | {"sanitize_overflow": False})
