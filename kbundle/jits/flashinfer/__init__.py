"""FlashInfer, whose prebuilt kernels come from two large packs or from NVIDIA's server.

This adapter ships what the workloads took from those. What FlashInfer compiles goes through nvcc.
"""

import sys

from kbundle.hooks.watching import after_import
from kbundle.jits.flashinfer import autotuning, cubins, modules, packs
from kbundle.providers.captured.answers import Answers
from kbundle.runtime.devices.current import is_dry_run


def install(answers: Answers, cache: str | None) -> None:
    env = sys.modules["flashinfer.jit.env"]
    # The paths reach nvcc's command lines, so they must be alike with the packs and without them.
    folder = env.FLASHINFER_CACHE_DIR / "kbundle"
    if not answers.skips(cubins.NAME):
        cubins.install(answers, folder / "cubins")
    # A pack that only production has may spare it a compile, and is left to do so.
    if cache or packs.was_installed(answers, "flashinfer_jit_cache"):
        modules.install(answers, folder / "modules")
    if is_dry_run():
        after_import(autotuning.MODULE, autotuning.install)
