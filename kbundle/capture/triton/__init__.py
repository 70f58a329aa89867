"""Triton, with its compiler, launcher and autotuner answered by a `Provider`.

Only this package uses Triton's private names, and `install` first checks that it knows them.
"""

import re

from kbundle.capture.provider import Obstacle, Provider

_OLDEST, _NEWEST = (3, 6), (3, 9)


def install(provider: Provider, cache: str | None = None) -> bool:
    """Call this once, after `import triton`. `cache` is for what Triton still compiles itself.

    False if this Triton is not supported.
    """
    import triton

    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) <= _NEWEST:
        cause = (
            f"this is Triton {triton.__version__}, and kbundle supports "
            "{}.{} to {}.{}. Install one of those.".format(*_OLDEST, *_NEWEST)
        )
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
