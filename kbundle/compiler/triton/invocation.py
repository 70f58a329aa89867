"""Runs `triton.compile` in a worker, for a target that the machine need not have."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from kbundle.compiler.jobs import CrashError
from kbundle.compiler.python.loading import Rejected, set_environment
from kbundle.compiler.sandbox import Sandbox
from kbundle.compiler.triton import device
from kbundle.model.devices import typical_device
from kbundle.model.targets import Target

Locate = Callable[[str, int], str]
"""A function that returns the file and line for a line of a Triton function's `src`.

Triton's own errors count lines from the `def`, and name no file.
"""


def prepare(target: Target, sandbox: Sandbox, variables: Mapping[str, str]) -> Any:
    """Set this process up for one job, and return Triton's name for the target."""
    cache = sandbox.scratch / "triton"
    # Triton's cache key misses some globals, so a job must not see another's entries.
    shutil.rmtree(cache, ignore_errors=True)
    set_environment(**variables, TRITON_CACHE_DIR=str(cache), TRITON_DISABLE_LINE_INFO="1")
    from triton.backends.compiler import GPUTarget

    gpu = GPUTarget("cuda", target.sm, 32)
    device.install(gpu, typical_device(target.sm))
    return gpu


def compile_source(source: Any, target: Any, options: dict[str, Any], locate: Locate) -> Any:
    """Compile the source to a `CompiledKernel`. Raises Rejected for an error in the code."""
    import triton

    with _captured_stderr() as log:
        try:
            return triton.compile(source, target=target, options=options)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise _failure(error, source.fn.src, locate, log) from None


@contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    """Redirect file descriptor 2 to a temporary file.

    MLIR writes its diagnostics there, and its exception says only "PassManager::run failed".
    """
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _failure(error: BaseException, kernel: str, locate: Locate, log: IO[bytes]) -> Exception:
    from triton.compiler.errors import CompilationError

    if "`ptxas` failed with error code -" in str(error):
        return CrashError(str(error).splitlines()[0])
    # An error in a helper is wrapped once for each call that leads to it.
    while isinstance(error, CompilationError) and isinstance(error.__cause__, CompilationError):
        error = error.__cause__
    if isinstance(error, CompilationError):
        cause = error.error_message or str(error.__cause__ or "") or type(error).__name__
        lines, number = (error.src or "").splitlines(), getattr(error.node, "lineno", 0)
        if not 0 < number <= len(lines):
            return Rejected(f"{locate(kernel, 1)}: {cause}")
        return Rejected(f"{locate(error.src, number)}: in `{lines[number - 1].strip()}`: {cause}")
    log.seek(0)
    diagnostics = re.findall(r".*error: .*", log.read().decode(errors="replace"))
    text = re.sub(r"\S+\.ptx,? |Repro command: .*", "", str(error)).strip()
    return Rejected("\n".join([f"{locate(kernel, 1)}: {text}", *diagnostics[:3]]))


def function_named(source: str) -> str:
    return source.removeprefix("def ").partition("(")[0]
