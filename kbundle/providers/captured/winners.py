"""Finds an autotuner's recorded winners, and tells whether one still stands."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from kbundle.hooks.table import JITS
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact
from kbundle.model.targets import Target
from kbundle.model.winner_index import WinnerIndex
from kbundle.model.winners import Config, TuningKey, Winner, applicable
from kbundle.system.versions import installed_version

if TYPE_CHECKING:  # The stages do not wait for the runtime, nor production for the tuner.
    from kbundle.providers.captured.answers import Question, TunedCall
    from kbundle.tuning.records import Result


def nearest_first(
    winners: Iterable[Winner], key: TuningKey, device: Profile, target: Target
) -> Iterator[Winner]:
    """Order winners as a declared kernel orders its own, with this very key's winner first."""
    series = key.series
    alike = [winner for winner in winners if winner.key.series == series]
    numbered = (replace(winner, ordinal=number) for number, winner in enumerate(alike))
    table = applicable(numbered, range(len(alike)), device, target)
    return (alike[number] for number in WinnerIndex(table).nearest_first(key.bucket))


def own_winner(winners: Iterable[Winner], call: "TunedCall") -> Winner | None:
    winner = next(nearest_first(winners, call.key, call.device, call.target), None)
    return winner if winner and winner.key == call.key else None


def decision_among(winners: Iterable[Winner], question: "Question") -> Winner | None:
    """Return the device's own decision, or that of the most similar device with its target."""
    key, device = question.key, question.device
    same = (w for w in winners if w.key == key and w.timings is not None)
    return next(nearest_first(same, key, device, Target.native(device.sm)), None)


def position(config: Config | None, configs: Iterable[Config]) -> int | None:
    """Find a config's index by its spelling, since 1, 1.0 and true are different constants."""
    wanted = compact(config)
    return next((place for place, item in enumerate(configs) if compact(item) == wanted), None)


def compiler_of(jit: str) -> str:
    return f"{jit} {installed_version(*JITS[jit].distributions)}"


def still_stands(result: "Result", variant: Variant) -> bool:
    """Whether a candidate is the one that was raced, or differs from it only by its call."""
    made = variant.specialization
    assert made is not None
    origin = made.definitions.digest, compiler_of(made.jit)
    return variant.function.code == result.code or origin == (result.definitions, result.compiler)
