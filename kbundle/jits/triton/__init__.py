"""The adapter for Triton. It routes Triton's compiler, launcher and autotuner to `Answers`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A worker imports this package too.
    from kbundle.providers.captured.answers import Answers


def install(answers: "Answers", cache: str | None) -> None:
    """Patch Triton. `cache` is the folder for whatever Triton still compiles itself."""
    import triton

    from kbundle.jits.triton import autotuning, driver, interception, running, tuned_calls

    if cache:
        # Bypass the knob's setter, which would pass the folder on to child processes.
        vars(triton.knobs.cache)["dir"] = cache
    driver.install()
    interception.install(answers)
    tuned_calls.install()
    autotuning.install(answers)
    running.install(answers)
