"""Runs Triton's front end, and digests the IR that it makes so that kernels can be compared."""

import re
import sys
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from kbundle.model.encoding import digest
from kbundle.model.specializations import Argument, Constant, Group, Path, Specialization

PINNED_OPTIONS = {"debug": False, "enable_fp_fusion": True, "ptx_options": None}
"""The options whose defaults Triton reads from the environment, with their values when nothing is
set. A call records any other value, and a worker passes these for the rest, so neither process's
environment matters."""
_GLUON = "triton.experimental.gluon._runtime"
_STRING = r'"(?:\\.|[^"\\])*"'
_STRING_OR_SYMBOL = re.compile(rf"{_STRING}|(@(?:{_STRING}|[\w$.]+))")


def front_end_digest(src: Any, target: Any, options: dict[str, Any] | None) -> str:
    """Return a digest of the IR for these arguments of `triton.compile`.

    Raises whatever Triton's front end raises.
    """
    return module_digest(_module(src, target, options))


def inlined_ir(src: Any, target: Any, options: dict[str, Any]) -> str:
    """Return the text of a kernel's IR, with its calls inlined. No back end is run."""
    from triton._C.libtriton import ir, passes

    module = _module(src, target, options)
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "inline")
    return str(module.str_nodebug())


def _module(src: Any, target: Any, options: dict[str, Any] | None) -> Any:
    from triton._C.libtriton import ir
    from triton.compiler.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    parsed = backend.parse_options(dict(options or {}))
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(parsed)
    return src.make_ir(target, parsed, codegen, backend.get_module_map(), context)


def module_digest(module: Any) -> str:
    """Return a digest of an IR module.

    Symbols are replaced by numbers, because they hold module names and the `repr` of constants.
    """
    numbers: dict[str, int] = {}

    def renamed(match: re.Match[str]) -> str:
        return f"@{numbers.setdefault(match[1], len(numbers))}" if match[1] else match[0]

    return digest(_STRING_OR_SYMBOL.sub(renamed, module.str_nodebug()))


def source_of(
    kernel: Any, specialization: Specialization, constant: Callable[[Path, Constant], Any]
) -> Any:
    from triton.compiler import ASTSource

    constants, attributes = {}, {}
    for path, leaf in specialization.leaves():
        if isinstance(leaf, Constant):
            constants[path] = constant(path, leaf)
        elif leaf.is_one:
            constants[path] = 1
        elif leaf.multiple_of > 1:
            attributes[path] = [["tt.divisibility", leaf.multiple_of]]
    signature = {name: _type(argument) for name, argument in specialization.arguments.items()}
    source = sys.modules[_GLUON].GluonASTSource if kernel.is_gluon() else ASTSource
    return source(kernel, signature, constants, attributes)


def _type(argument: Argument) -> Any:
    if isinstance(argument, Group):
        items, make = map(_type, argument.items), namedtuple
        return make(argument.name, argument.fields)(*items) if argument.fields else tuple(items)
    return "constexpr" if isinstance(argument, Constant) or argument.is_one else argument.type
