"""Collects the options and variables that shape a compile, except those that its target implies."""

import os
import re
from functools import cache
from typing import Any, NamedTuple

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import make_backend

from kbundle.jits.triton.front_end import PINNED_OPTIONS
from kbundle.jits.triton.naming import Uncapturable
from kbundle.jits.triton.tools import LIBDEVICE, OWN_LIBDEVICE, assembler_for, content_of
from kbundle.model.candidates import Value

_REFUSED_OPTIONS = ("arch", "extern_libs", "instrumentation_mode", "ir_override")
_REFUSED_VARIABLES = re.compile(r"PLUGIN_PATH|EXPERIMENTAL_CONSAN")
_IGNORED_VARIABLES = re.compile(
    r"DUMP|TIMING|DIAGNOSTICS|LLVM_DEBUG|MULTITHREADING|LINE_INFO|IR_LOC|DI_LOCAL|VERSION_CHECK"
    r"|AMDGCN|_HIP_|_ASAN"  # These are for AMD's back end.
    r"|FP_FUSION"  # An option holds its effect.
)


class Settings(NamedTuple):
    options: dict[str, Any]
    variables: dict[str, Value]
    assembler: str | None
    files: dict[str, str]


def settings_of(target: Any, options: dict[str, Any] | None, *, is_generated: bool) -> Settings:
    _refuse_hooks()
    backend, defaults = _defaults(target)
    effective = vars(backend.parse_options(dict(options or {})))
    changed = {name: value for name, value in effective.items() if value != defaults[name]}
    variables, (assembler, files) = (
        _environment(),
        assembler_for(int(target.arch), is_generated=is_generated),
    )
    if (libraries := dict(effective["extern_libs"])).keys() == {"libdevice"}:
        changed.pop("extern_libs", None)
        if (path := libraries["libdevice"]) != OWN_LIBDEVICE:
            if (content := content_of(path)) is None:
                raise Uncapturable(f"its libdevice, {path}, cannot be read")
            variables[LIBDEVICE], files[content] = content, os.path.abspath(path)
    for name in _REFUSED_OPTIONS:
        if name in changed:
            raise Uncapturable(f"the option {name}={changed[name]!r} cannot be described")
    return Settings(changed, variables, assembler, files)


def _environment() -> dict[str, Value]:
    variables = get_cache_invalidating_env_vars() | {
        # A program may set these as knobs, and leave the process's environment alone.
        "TRITON_F32_DEFAULT": knobs.language.fp32_default,
        "DISABLE_PTXAS_OPT": knobs.nvidia.disable_ptxas_opt and "true",
        "TRITON_ALLOW_NON_CONSTEXPR_GLOBALS": (
            knobs.compilation.allow_non_constexpr_globals and "true"
        ),
    }
    found = {}
    for name, value in sorted(variables.items()):
        if value and value != "false" and not _IGNORED_VARIABLES.search(name):
            if _REFUSED_VARIABLES.search(name):
                raise Uncapturable(f"what {name} does to a kernel cannot be described")
            found[name] = value
    return found


def _refuse_hooks() -> None:
    hooks = {
        "TRITON_OVERRIDE_ARCH": knobs.runtime.override_arch,
        "TRITON_KERNEL_OVERRIDE": knobs.compilation.override,
        "add_stages_inspection_hook": getattr(knobs.runtime, "add_stages_inspection_hook", None),
    }
    for name, value in hooks.items():
        if value:
            raise Uncapturable(f"what {name} does to a kernel cannot be described")


@cache
def _defaults(target: Any) -> tuple[Any, dict[str, Any]]:
    if target.backend != "cuda":
        raise Uncapturable(f"it is compiled for {target.backend}, and a bundle holds CUDA code")
    backend = make_backend(target)
    return backend, {**vars(backend.parse_options(dict(PINNED_OPTIONS))), **PINNED_OPTIONS}
