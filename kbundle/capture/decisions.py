"""Finds the recorded choices of config that are nearest to an autotuner's key."""

from collections.abc import Iterable, Iterator

from kbundle.model.captured import Config, Decision, TuningKey, triton_target
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact
from kbundle.model.targets import Target
from kbundle.model.winners import Winner, WinnerIndex, applicable


def nearest_first(
    decisions: Iterable[Decision], key: TuningKey, device: Profile, target: Target
) -> Iterator[Decision]:
    """In the order that a declared kernel tries its winners: the key's own comes first."""
    series = key.series
    alike = [decision for decision in decisions if decision.key.series == series]
    winners = (
        Winner(item.device, triton_target(item.device.sm), item.key.bucket, number)
        for number, item in enumerate(alike)
    )
    table = applicable(winners, range(len(alike)), device, target)
    return (alike[number] for number in WinnerIndex(table).nearest_first(key.bucket))


def position(config: Config | None, configs: Iterable[Config]) -> int | None:
    """By spelling, since 1, 1.0 and true are equal and yet different constants."""
    wanted = compact(config)
    return next((place for place, item in enumerate(configs) if compact(item) == wanted), None)
