"""Says in plain words what a bundle does where nothing has been tuned."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kbundle.hooks.table import owner_of, title_of
from kbundle.model.errors import listing
from kbundle.model.warning import warning
from kbundle.model.winners import Winner
from kbundle.recording.journal import Entries, of_kind

_FIX = "Run `kbundle tune` on a GPU, and ship again."


def of_options(entries: Entries) -> Iterator[str]:
    """Warn of each option by which the program asked its JIT to choose by timing."""
    choices = defaultdict(set)
    for item in of_kind("untuned", entries):
        choices[item["option"]].add(item["choice"])
    for option, own in sorted(choices.items()):
        yield warning(
            "untuned-option",
            f"The program asks for `{option}`, but the bundle serves untuned defaults for "
            f"{len(own)} of the choices that this option makes by timing. {_FIX}",
        )


def of_autotuners(winners: Iterable[Winner]) -> Iterator[str]:
    """Warn of the autotuners that have no winner for some key."""
    untuned = [w for w in winners if w.time_us is None and w.timings is None]
    if names := _names(w for w in untuned if w.config is None):
        effect = "so each start benchmarks their shipped configs"
        yield warning("untuned", f"The autotuners of {names} have no winners, {effect}. {_FIX}")
    if names := _names(w for w in untuned if w.config is not None):
        effect = 'so the bundle serves their first configs, as `untuned = "first"` asks'
        yield warning("untuned", f"The autotuners of {names} have no winners, {effect}. {_FIX}")


def _names(winners: Iterable[Winner]) -> str:
    """Name each kernel, but sum up those that Inductor generated, whose names are digests."""
    owners = {w.key.kernel: owner_of(w.jit or "", w.key.kernel) for w in winners}
    generated = f"{title_of('inductor')}'s kernels"
    return listing(sorted({generated if j == "inductor" else k for k, j in owners.items()}), most=4)
