"""The adapter for FlashAttention 4. It lets that library's CuTe DSL kernels skip tracing."""

import sys

from kbundle.hooks.patching import patch
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import is_tested
from kbundle.jits.cute import keys
from kbundle.providers.captured.answers import Answers, Mode


def install(answers: Answers, cache: str | None) -> None:
    if not is_tested(row := JITS["flash_attn"]):
        return
    keys.allow_shortcuts("flash_attn.cute", traces=["quack"], prefixes=["FA_", "FLASH_ATTENTION_"])
    # Turn off the library's own cache, whose key leaves out quack's source.
    if cache or answers.mode is Mode.LOAD:
        patch(sys.modules[row.module], CUTE_DSL_CACHE_ENABLED=False)
