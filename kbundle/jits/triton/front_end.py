"""A digest of what Triton's front end makes of a kernel, to compare a live one with its copy."""

import re
from typing import Any

from kbundle.model.encoding import digest

PINNED_OPTIONS = {"debug": False, "enable_fp_fusion": True, "ptx_options": None}
"""The options whose default Triton takes from the environment, as they are when none is set. A call
records any other value, and a worker passes these for the rest, so neither environment matters."""
_STRING = r'"(?:\\.|[^"\\])*"'
_STRING_OR_SYMBOL = re.compile(rf"{_STRING}|(@(?:{_STRING}|[\w$.]+))")


def front_end_digest(src: Any, target: Any, options: dict[str, Any] | None) -> str:
    """Takes the arguments of `triton.compile`, and raises what its front end would."""
    from triton._C.libtriton import ir
    from triton.compiler.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    parsed = backend.parse_options(dict(options or {}))
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(parsed)
    return module_digest(src.make_ir(target, parsed, codegen, backend.get_module_map(), context))


def module_digest(module: Any) -> str:
    """Symbols are numbered, because they hold module names and the `repr` of constants."""
    numbers: dict[str, int] = {}

    def renamed(match: re.Match[str]) -> str:
        return f"@{numbers.setdefault(match[1], len(numbers))}" if match[1] else match[0]

    return digest(_STRING_OR_SYMBOL.sub(renamed, module.str_nodebug()))
