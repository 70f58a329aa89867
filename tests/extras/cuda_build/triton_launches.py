"""Has the test machine compute small Triton launches, stock or served, as a dry run does."""

import os
import sys
import threading
import time
from functools import partial

_spent = 0.0
launching = threading.local()
"""Its `function` describes the kernel that this thread is launching, if that is Triton's."""


def install(log):
    """`log` always holds the seconds that this has taken."""
    from kbundle.hooks.watching import after_import

    launch = partial(_launch, os.open(log, os.O_WRONLY | os.O_CREAT))
    after_import("triton.compiler.compiler", partial(_for_stock, launch))
    after_import("kbundle.jits.triton.kernels", partial(_for_served, launch))


def _for_stock(launch):
    compiled = sys.modules["triton.compiler.compiler"].CompiledKernel
    stock = compiled.run.fget

    def run(self, launcher, *args):
        from kbundle.compiler.triton.compiled import describe_compiled

        if "described" not in vars(self):
            self.described = describe_compiled(self, self.src.signature)[1]
        launch(self, self.described, args[:3], args[9:], partial(launcher, *args))

    def get(self):
        module = self.src.fn.fn.__module__ if hasattr(self.src, "fn") else "torch._inductor"
        launcher = stock(self)
        return launcher if module.startswith("torch._inductor") else partial(run, self, launcher)

    compiled.run = property(get)


def _for_served(launch):
    kernel = sys.modules["kbundle.jits.triton.kernels"].Kernel
    served = kernel.launch

    def computed(self, grid, stream, args):
        args = tuple(args)
        drop = partial(served, self, grid, stream, args)
        launch(self, self._code.variant.function, grid, args, drop)

    kernel.launch = computed


def _launch(log, kernel, function, grid, args, drop):
    """The driver cannot tell which pointers a cubin only reads, and `function` can."""
    global _spent
    started = time.perf_counter()

    def drop_as_described():
        global _spent
        began, launching.function = time.perf_counter(), function
        try:
            drop()
        finally:
            launching.function = None
            _spent -= time.perf_counter() - began

    from kbundle.jits.triton import computing

    try:
        computing.launch(kernel, grid, args, drop_as_described)
    finally:
        _spent += time.perf_counter() - started
    os.pwrite(log, b"%20.6f" % _spent, 0)
