"""quack, whose kernels are CuTe DSL's. With this adapter, they need not be traced or raced."""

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
    keys.vouch("quack", prefixes=["QUACK_"])
    # Its own key leaves out the architecture.
    if cache or answers.mode is Mode.LOAD:
        patch(sys.modules[row.module], CACHE_ENABLED=False)
    after_import("quack.autotuner", partial(_install_autotuning, answers))


def _install_autotuning(answers: Answers) -> None:
    import_module(f"{__name__}.autotuning").install(answers)
