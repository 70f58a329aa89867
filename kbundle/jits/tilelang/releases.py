"""Hides the differences between the supported releases of TileLang."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tilelang
from tilelang.contrib import nvcc

from kbundle.system.versions import release

_RELEASE = release(tilelang.__version__, 3)

STAMPS_THE_TOOLCHAIN = _RELEASE >= (0, 1, 16)
"""Whether TileLang asks nvcc for its version, for the key of its own cache."""


class Route(NamedTuple):
    """The target that a kernel is compiled for, and the back end that runs it."""

    target: Any
    target_host: Any
    execution_backend: str
    backend_context: Any = None
    """From 0.1.14 on, this holds the other three."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Route":
        """Read the route from the arguments of `KernelCache.cached`."""
        if context := arguments.get("backend_context"):
            return cls(context.target, context.target_host, context.execution_backend.name, context)
        return cls(arguments["target"], arguments["target_host"], arguments["execution_backend"])

    @property
    def is_cuda(self) -> bool:
        return hasattr(self.target, "kind") and self.target.kind.name == "cuda"

    @property
    def keywords(self) -> dict[str, Any]:
        """The keyword arguments that make a `JITKernel` take this route."""
        return {k: v for k, v in self._asdict().items() if k != "backend_context" or v}


def own_flags() -> list[str]:
    """Return the flags that TileLang puts before a kernel's own.

    Before 0.1.16, none of them names the toolkit.
    """
    flags: list[str] = nvcc.default_compile_options()
    return flags if _RELEASE >= (0, 1, 16) else flags[:3]


def compile_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with which TileLang's autotuner compiles a config.

    From 0.1.13 on, a config can set pass configs.
    """
    from tilelang.autotuner import tuner

    given = dict(config)
    if _RELEASE >= (0, 1, 13):
        given[tuner._PASS_CONFIGS_KEY] = given.pop("pass_configs", None)
    return given


def turn_off_caches(tuner: Any) -> None:
    """Stop an autotuner from reading or writing its caches of winners."""
    tuner.generate_cache_key = lambda *_: None
    if _RELEASE < (0, 1, 13):  # These releases treat None as a key like any other.
        tuner._memory_cache = {}
        tuner._load_result_from_disk = tuner._save_result_to_disk = lambda *_: None


def no_early_stop() -> dict[str, float]:
    """Return the keywords that stop the autotuner's benchmark ending early, from 0.1.13 on."""
    return {"early_stop_factor": 1} if _RELEASE >= (0, 1, 13) else {}
