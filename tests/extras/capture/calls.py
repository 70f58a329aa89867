"""Programs written to files, and what Triton's own binder makes of calls to their kernels."""

import importlib.util
import textwrap

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

HEADER = "import triton\nimport triton.language as tl\n"


def load(path, text, name=None, **given):
    """Run `text` as a module that starts with the globals `given`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(name or path.stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(given)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def call(kernel, *args, sm=90, **kwargs):
    """The arguments that a launch would give `triton.compile`."""
    target = GPUTarget("cuda", sm, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *parts = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    return source(kernel, *parts), target, vars(options)
