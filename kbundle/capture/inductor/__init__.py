"""`torch.compile`, with the kernels that Inductor generates answered by a `Provider`.

Importing this package imports no part of torch. Each hook waits for the module that it changes.
"""

import os
import re
import sys
from functools import partial

from kbundle.capture.provider import Obstacle, Provider
from kbundle.hooks.watching import after_import

_OLDEST, _NEWEST = (2, 11), (2, 13)
_RUNTIME = "torch._inductor.runtime.triton_heuristics"


def install(provider: Provider) -> None:
    """Call this once, after Triton's compiler has been replaced."""
    after_import("torch._dynamo.trace_rules", _hide_from_dynamo)
    after_import("torch._inductor.config", _set_defaults)
    after_import(_RUNTIME, partial(_install_runtime, provider))


def _is_supported() -> bool:
    version = re.findall(r"\d+", sys.modules["torch"].__version__)
    return _OLDEST <= tuple(map(int, version[:2])) <= _NEWEST


def _hide_from_dynamo() -> None:
    """Between two graphs, Dynamo would try to compile the code that serves a launch."""
    if _is_supported():
        rules = sys.modules["torch._dynamo.trace_rules"]
        rules.SKIP_DIRS.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
        rules._recompile_re()


def _set_defaults() -> None:
    if _is_supported():
        from kbundle.capture.inductor import settings

        settings.set_defaults()


def _install_runtime(provider: Provider) -> None:
    if not _is_supported():
        cause = (
            f"this is torch {sys.modules['torch'].__version__}, and kbundle supports torch.compile "
            "in {}.{} to {}.{}. Install one of those.".format(*_OLDEST, *_NEWEST)
        )
        runtime = sys.modules[_RUNTIME]
        construct = runtime.CachingAutotuner.__init__

        # Many programs import Inductor and never use it.
        def report(*args: object, **kwargs: object) -> None:
            if not provider.skips("inductor.*"):
                provider.cannot_capture(Obstacle("inductor.*", str(runtime.__file__), 1, cause))
            construct(*args, **kwargs)

        runtime.CachingAutotuner.__init__ = report
        return
    from kbundle.capture.inductor import autotuning, settings

    settings.close_other_routes()
    autotuning.install(provider)
