"""A fast path from `kernel[grid](...)` to a launch, for a call that Triton has seen before.

Triton's own binder still decides which candidate a call gets. Anything else, such as compiling,
calling a hook or raising an error, is left to Triton's own `run`.
"""

from collections.abc import Callable
from typing import Any

import triton
from triton import knobs
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction

from kbundle.hooks.patching import patch
from kbundle.jits.triton.kernels import Kernel
from kbundle.jits.triton.naming import kernel_name
from kbundle.providers.captured.answers import Answers

_stock_run = JITFunction.run
_drivers, _runtime, _compilation = triton.runtime.driver, knobs.runtime, knobs.compilation
_skips: Callable[[str], bool]


def install(answers: Answers) -> None:
    global _skips
    _skips = answers.skips
    patch(JITFunction, run=_run)
    patch(Heuristics, run=_run_heuristics)


def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    on_enter, on_exit = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    hooked = getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit)
    hooked = hooked or self.pre_run_hooks or _runtime.add_stages_inspection_hook
    if warmup or hooked or "_kbundle_skipped" in self.__dict__:
        return _stock_run(self, *args, grid=grid, warmup=warmup, **kwargs)
    driver = _drivers._active or _drivers.active
    device = driver.get_current_device()
    kernels, keys, _, _, binder = self.device_caches[device]
    try:
        bound, specialization, options = binder(*args, **kwargs)
        switches = self.debug, _runtime.debug, _compilation.instrumentation_mode
        key = (switches, *specialization, *options.items())
        kernel = kernels.get(keys.get(key))
    except TypeError:
        return _stock_run(self, *args, grid=grid, warmup=False, **kwargs)
    for (name, _), (value, scope) in self.used_global_vals.items():
        if (now := scope.get(name)) is not value and now != value:
            kernel = None
    if kernel is None:
        kernel = _stock_run(self, *args, grid=grid, warmup=False, **kwargs)
        # Triton passes an option of that name to the binder, so the two would bind differently.
        if type(kernel) is Kernel and "debug" not in self.arg_names:
            keys[key] = next((k for k, known in list(kernels.items()) if known is kernel), None)
        elif type(kernel) is not Kernel and _skips(kernel_name(self)):
            self._kbundle_skipped = True
        return kernel
    if callable(grid):
        grid = grid(bound)
    kernel.launch(tuple(grid), driver.get_current_stream(device), bound.values())
    return kernel


def _run_heuristics(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel's heuristics. This names the arguments once, and Triton once per heuristic."""
    named = dict(zip(self.arg_names, args, strict=False))
    named.update(kwargs)
    for name, heuristic in self.values.items():
        named[name] = kwargs[name] = heuristic(named.copy())
    return self.fn.run(*args, **kwargs)
