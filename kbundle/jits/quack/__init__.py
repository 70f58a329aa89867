"""The adapter for quack. It lets that library's CuTe DSL kernels skip tracing and benchmarks."""

import sys
from functools import partial
from importlib import import_module

from kbundle.hooks.patching import patch
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import is_tested
from kbundle.hooks.watching import after_import
from kbundle.jits.cute import keys
from kbundle.providers.captured.answers import Answers, Mode


def install(answers: Answers, cache: str | None) -> None:
    if not is_tested(row := JITS["quack"]):
        return
    keys.allow_shortcuts("quack", prefixes=["QUACK_"])
    # Turn off quack's own cache, whose key leaves out the architecture.
    if cache or answers.mode is Mode.LOAD:
        patch(sys.modules[row.module], CACHE_ENABLED=False)
    after_import("quack.autotuner", partial(_install_autotuning, answers))


def _install_autotuning(answers: Answers) -> None:
    import_module(f"{__name__}.autotuning").install(answers)
