"""All that differs between the supported releases of TileLang, as far as kbundle depends on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tilelang
from tilelang.contrib import nvcc

from kbundle.system.versions import release

_RELEASE = release(tilelang.__version__, 3)

STAMPS_THE_TOOLCHAIN = _RELEASE >= (0, 1, 16)
"""Whether it asks nvcc for its version, for the key of its own cache."""


class Route(NamedTuple):
    """What a kernel is compiled for, and what is to run it."""

    target: Any
    target_host: Any
    execution_backend: str
    backend_context: Any = None
    """From 0.1.14 on, this holds the other three."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Route":
        """`arguments` are those of `KernelCache.cached`."""
        if context := arguments.get("backend_context"):
            return cls(context.target, context.target_host, context.execution_backend.name, context)
        return cls(arguments["target"], arguments["target_host"], arguments["execution_backend"])

    @property
    def is_cuda(self) -> bool:
        return hasattr(self.target, "kind") and self.target.kind.name == "cuda"

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that tell a `JITKernel` to take this route."""
        return {k: v for k, v in self._asdict().items() if k != "backend_context" or v}


def own_flags() -> list[str]:
    """Those that it gives nvcc ahead of a kernel's. Before 0.1.16, none names the toolkit."""
    flags: list[str] = nvcc.default_compile_options()
    return flags if _RELEASE >= (0, 1, 16) else flags[:3]


def compile_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """What its autotuner compiles a config with. From 0.1.13 on, that can set pass configs."""
    from tilelang.autotuner import tuner

    given = dict(config)
    if _RELEASE >= (0, 1, 13):
        given[tuner._PASS_CONFIGS_KEY] = given.pop("pass_configs", None)
    return given


def turn_off_caches(tuner: Any) -> None:
    """Keep one run of an autotuner from its records of winners."""
    tuner.generate_cache_key = lambda *_: None
    if _RELEASE < (0, 1, 13):  # It takes None for a key like any other.
        tuner._memory_cache = {}
        tuner._load_result_from_disk = tuner._save_result_to_disk = lambda *_: None


def no_early_stop() -> dict[str, float]:
    """The keywords that keep its autotuner's benchmark from stopping early, from 0.1.13 on."""
    return {"early_stop_factor": 1} if _RELEASE >= (0, 1, 13) else {}
