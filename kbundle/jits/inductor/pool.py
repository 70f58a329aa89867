"""Starts Inductor's compile pool at the first kernel left to Triton, and gives it no served kernel.

Its workers import torch, which would take a core from a process that has nothing to compile.
"""

import threading
from typing import Any

from torch._inductor import async_compile, codecache

from kbundle.hooks.patching import patch
from kbundle.jits.inductor import autotuning
from kbundle.jits.inductor.questions import is_timing
from kbundle.jits.inductor.worker import compile_in_worker
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import is_dry_run

_this_thread = threading.local()
_is_wanted = threading.Event()


def install(answers: Answers) -> None:
    stock_triton, stock_threads = (
        async_compile.AsyncCompile.triton,
        async_compile.get_compile_threads,
    )

    def get_compile_threads() -> int:
        is_open = _is_wanted.is_set() and not getattr(_this_thread, "is_served", False)
        return int(stock_threads()) if is_open else 1

    def triton(self: Any, kernel_name: str, source_code: str, *rest: Any, **named: Any) -> Any:
        kernel = codecache._load_triton_kernel_from_source(kernel_name, source_code)
        is_served = autotuning.is_narrowed(kernel) or is_dry_run()
        if not is_served:
            _is_wanted.set()
            if self.use_process_pool():
                autotuning.report_miss(answers, kernel)
        _this_thread.is_served = is_served and not is_timing()
        try:
            return stock_triton(self, kernel_name, source_code, *rest, **named)
        finally:
            _this_thread.is_served = False

    patch(async_compile.AsyncCompile, triton=triton)
    patch(async_compile, get_compile_threads=get_compile_threads)
    patch(async_compile, _worker_compile_triton=compile_in_worker)
