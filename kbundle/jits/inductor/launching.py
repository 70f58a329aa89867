"""Gives served code to Inductor's static launcher, so that a launch costs what it always did.

Where that launcher would not do, Inductor calls the kernel's own `run`, which is kbundle's.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CompileResult, StaticTritonCompileResult

from kbundle.hooks.patching import patch
from kbundle.jits.triton.kernels import Kernel
from kbundle.runtime.devices.current import is_dry_run
from kbundle.runtime.launch.uses import listeners


def install() -> None:
    stock_static, stock_generate = (
        StaticTritonCompileResult.can_statically_launch,
        CompileResult._gen_launcher_code,
    )

    def can_statically_launch(kernel: Any, inductor_meta: Any, triton_meta: Any, kind: Any) -> Any:
        if not isinstance(kernel, Kernel):
            return stock_static(kernel, inductor_meta, triton_meta, kind)
        return _static(kernel) if _is_eligible(kernel, inductor_meta, triton_meta, kind) else None

    def generate(
        self: Any, scope: Any, names: Any, arguments: Any, *rest: Any, **named: Any
    ) -> Any:
        if served := getattr(self.kernel, "served", None):
            scope |= {"_listeners": listeners, "_note_launch": served.note_launch}
            arguments = [f"(_listeners and _note_launch()) or {arguments[0]}", *arguments[1:]]
        elif isinstance(self.kernel, Kernel) and self.compile_meta.get("device") is None:
            scope["runner"] = _on_any_device(self.kernel)
        return stock_generate(self, scope, names, arguments, *rest, **named)

    patch(StaticTritonCompileResult, can_statically_launch=staticmethod(can_statically_launch))
    patch(CompileResult, _gen_launcher_code=generate)


def _is_eligible(kernel: Kernel, inductor_meta: Any, triton_meta: Any, kind: Any) -> bool:
    """Whether the static launcher can launch a kernel. Inductor's own test needs a cubin file."""
    config, facts = torch._inductor.config, kernel.metadata
    is_users = kind == HeuristicType.USER_AUTOTUNE
    return bool(
        config.use_static_triton_launcher
        and hasattr(torch._C, "_StaticCudaLauncher")
        and (not is_dry_run() or _is_rehearsal(kernel))
        and not (config.cpp_wrapper or inductor_meta.get("store_cubin"))
        and not (facts.launch_cooperative_grid or facts.launch_pdl)
        and triton_meta.get("device") is not None
        # The launcher lays out the arguments by the call's signature, and not by the code's.
        and not kernel.takes_a_constant
        # It encodes a tensor map through Triton's extension module, which needs a C compiler.
        and not getattr(facts, "tensordesc_meta", None)
        and (config.static_launch_user_defined_triton_kernels or not is_users)
    )


def _is_rehearsal(kernel: Kernel) -> bool:
    """Whether `check` serves the kernel over the stand-in driver, which sees its pointers."""
    choice = kernel._code.choice
    return bool(choice and choice.catalog) and "kbundle.dryrun.values.launches" in sys.modules


def _on_any_device(kernel: Kernel) -> Callable[..., None]:
    """Return a launcher that runs on whichever GPU is current, as `compile_on_one_rank` needs."""
    run_on = cache(lambda device: kernel.unloaded_copy().run)
    return lambda *args: run_on(torch.cuda.current_device())(*args)


def _static(kernel: Kernel) -> Any:
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    def load_kernel(device: int) -> None:
        """Give the static launcher only the function. It would unload a module."""
        static.function = kernel.external_handle()
        if is_dry_run():
            from kbundle.dryrun.values.launches import handle_for

            static.function = handle_for(kernel._code.variant.function)
        static.n_regs, static.n_spills = kernel.n_regs, kernel.n_spills

    kernel._cubin_path = f"{kernel.name}.cubin"
    try:
        static = StaticallyLaunchedCudaKernel(kernel)
    except NotImplementedError:
        return None
    static.served, static.load_kernel = kernel, load_kernel
    return static
