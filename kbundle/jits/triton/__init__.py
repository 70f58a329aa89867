"""Triton, with its compiler, launcher and autotuner brought to kbundle's `Answers`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers


def install(answers: "Answers", cache: str | None) -> None:
    """`cache` is for what Triton still compiles itself."""
    import triton

    from kbundle.jits.triton import autotuning, driver, interception, running, tuned_calls

    if cache:
        # Not through the knob's setter, which would hand it on to child processes.
        vars(triton.knobs.cache)["dir"] = cache
    driver.install()
    interception.install(answers)
    tuned_calls.install()
    autotuning.install(answers)
    running.install(answers)
