"""The job that Inductor's compile workers get. A worker may import this before torch or Triton."""

from typing import Any


def compile_in_worker(*args: Any) -> Any:
    """Compile a kernel as stock Inductor would, although the worker inherits the bundle."""
    import triton  # noqa: F401
    from torch._inductor.runtime import compile_tasks

    from kbundle.jits.triton.driver import capture_disabled

    capture_disabled.set()
    return compile_tasks._worker_compile_triton(*args)
