"""A key for a `cute.compile` that is taken before tracing, and covers all that tracing reads.

That cannot be known of just any Python. So there is a key only where all the code is that of
libraries whose adapters vouch that their kernels read nothing but their arguments, their modules'
globals and their own variables.
"""

import functools
import hashlib
import inspect
import platform
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cutlass
from cutlass.cutlass_dsl import CuTeDSL

from kbundle.jits.cute.describing import cuda_version, is_passed
from kbundle.jits.cute.walking import Walk, package_of
from kbundle.jits.traced import variables
from kbundle.model.encoding import digest

BASELINE_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"

_vouched: dict[str, tuple[str, ...]] = {}
_prefixes = {"CUTE_DSL_"}


def vouch(package: str, *, traces: Sequence[str] = (), prefixes: Sequence[str] = ()) -> None:
    """`traces` names other packages whose code its kernels run, and `prefixes` its variables."""
    _vouched[package] = (package, *traces)
    _prefixes.update(prefixes)


def of_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: str
) -> str | None:
    """None for a function of no such library. Raises Unvouched."""
    packages = _vouched.get(package_of(function.__globals__["__name__"], [*_vouched]) or "")
    if not (packages and _vouched.keys() >= {*packages}):
        return None
    walk, parameters = Walk(packages), inspect.signature(function).parameters.values()
    passed = {n for n, pair in enumerate(zip(parameters, args, strict=False)) if is_passed(*pair)}
    given = [_kind(value) if n in passed else walk.value(value) for n, value in enumerate(args)]
    call = [walk.value(function), given, walk.value(dict(kwargs)), options]
    arch, sources = CuTeDSL._get_dsl().envar.arch, [*map(_source, packages)]
    return digest([call, walk.scopes(), arch, variables(*_prefixes), _tools(), sources])


def _kind(number: Any) -> str:
    is_wide = type(number) is int and number.bit_length() > 31
    return f"{type(number).__name__}{'64' * is_wide}"


@functools.cache
def _source(package: str) -> str:
    spec = find_spec(package)
    assert spec is not None
    folder, whole = Path(spec.origin or "").parent, hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        whole.update(
            f"{path.relative_to(folder)}:{len(data := path.read_bytes())}:".encode() + data
        )
    return whole.hexdigest()


@functools.cache
def _tools() -> list[Any]:
    import tvm_ffi

    own = CuTeDSL._get_dsl().get_version().hexdigest(), cutlass.__version__, cuda_version()
    return [*own, tvm_ffi.__version__, sys.version_info[:2], platform.machine()]
