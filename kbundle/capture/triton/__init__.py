"""Triton, with its compiler, launcher and autotuner answered by a `Provider`.

Only this package uses Triton's private names, and `install` first checks that it knows them.
"""

from kbundle.capture.provider import Obstacle, Provider
from kbundle.hooks.versions import TRITON


def install(provider: Provider, cache: str | None = None) -> bool:
    """Call this once, after `import triton`. `cache` is for what Triton still compiles itself.

    False if this Triton is not supported.
    """
    import triton

    if TRITON.is_too_old(version := triton.__version__) or TRITON.is_newer(version):
        cause = f"this is Triton {version}, and kbundle supports {TRITON}. Install one of those."
        provider.cannot_capture(Obstacle("any kernel", triton.__file__, 1, cause))
        return False
    from kbundle.capture.triton import autotuning, compiling, driver, running

    if cache:
        # Not through the knob's setter, which would hand it on to child processes.
        vars(triton.knobs.cache)["dir"] = cache
    driver.install()
    compiling.install(provider)
    autotuning.install(provider)
    running.install()
    return True
