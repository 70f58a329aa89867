"""The adapter for FlashInfer. It ships the prebuilt kernels that the workloads used.

Those come from NVIDIA's server, or from one of two large wheels, called packs here. What FlashInfer
compiles itself is captured through nvcc.
"""

import sys

from kbundle.hooks.watching import after_import
from kbundle.jits.flashinfer import autotuning, cubins, modules, packs
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import is_dry_run


def install(answers: Answers, cache: str | None) -> None:
    env = sys.modules["flashinfer.jit.env"]
    # These paths appear in nvcc's commands, so they must be the same with and without the packs.
    folder = env.FLASHINFER_CACHE_DIR / "kbundle"
    if not answers.skips(cubins.NAME):
        cubins.install(answers, folder / "cubins")
    # If only production has the pack, leave FlashInfer to use it, since that may save a compile.
    if cache or packs.was_installed(answers, "flashinfer_jit_cache"):
        modules.install(answers, folder / "modules")
    if is_dry_run():
        after_import(autotuning.MODULE, autotuning.install)
