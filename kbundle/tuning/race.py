"""Finds the fastest of some candidates in few launches. It knows nothing of GPUs.

Everyone still in runs once a round, in a new order, so a drifting clock slows all alike. After
each heat the clear losers leave, and so does the slower half; the launches that this saves go to
telling the leaders apart.
"""

import itertools
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

LAUNCHES_EACH = 18
"""The average that a large field may cost. A small one may cost MIN_LAUNCHES."""
MIN_LAUNCHES = 400
_MIN_ROUNDS, _MAX_ROUNDS = 3, 120
_RUN_OFF_ROUNDS = 8
_LEADERS = 3
_CLEARLY = 3.0
"""Standard errors behind the leader."""
_IRRELEVANT = 0.002
"""A relative difference that is not worth another launch."""


@dataclass(frozen=True)
class Standing:
    contestant: int
    time: float
    """On the clock of the winner's last rounds, so that times can be compared."""
    spread: float


def race(
    count: int,
    measure: Callable[[int], float],
    out_of_time: Callable[[], bool] = lambda: False,
    on_heat: Callable[[list[Standing]], None] = lambda _: None,
    seed: int = 0,
) -> list[Standing]:
    """Contestants 0 to `count - 1`, the winner first and then by how long they lasted.

    One round is always run. After that, `out_of_time` ends the race at the next launch.
    """
    shuffler = random.Random(seed)
    samples: list[list[float]] = [[] for _ in range(count)]
    active, out = list(range(count)), list[int]()
    launches = max(LAUNCHES_EACH * count, MIN_LAUNCHES)

    def run_round() -> bool:
        times = {}
        for contestant in shuffler.sample(active, len(active)):
            if samples[active[0]] and out_of_time():
                return False
            times[contestant] = math.log(max(measure(contestant), 1e-3))
        for contestant, time in times.items():
            samples[contestant].append(time)
        return True

    def heat(rounds: int) -> bool:
        nonlocal active, launches
        launches -= rounds * len(active)
        finished = all(run_round() for _ in range(rounds))
        scores, error = _score([samples[contestant] for contestant in active])
        ranked = sorted(zip(scores, active, strict=True))
        close = sum(score - ranked[0][0] <= _CLEARLY * error for score, _ in ranked)
        staying = min(close, max(-(-len(active) // 2), _LEADERS))
        order = [contestant for _, contestant in ranked]
        active, out[:0] = order[:staying], order[staying:]
        on_heat(_standings(active, samples))
        return finished and (error > _IRRELEVANT or len(active) > _LEADERS)

    def rounds_left() -> int:
        return min(launches // len(active), _MAX_ROUNDS - len(samples[active[0]]))

    going = heat(_MIN_ROUNDS)
    while going and len(active) > 1 and rounds_left() > 0:
        heats_left = max(math.ceil(math.log2(len(active) / _LEADERS)), 0) + 1
        share = launches // (heats_left * len(active))
        going = heat(min(max(share, 1), 2 * len(samples[active[0]]), rounds_left()))
    if len(samples[active[0]]) < _RUN_OFF_ROUNDS:
        heat(_RUN_OFF_ROUNDS - len(samples[active[0]]))
    return _standings(active + out, samples)


def _score(samples: list[list[float]]) -> tuple[list[float], float]:
    """Each one's typical log time, less drift and outliers, and the error of a difference."""
    rounds = len(samples[0])
    levels = [statistics.median(own) for own in samples]
    drift = [
        statistics.median(own[i] - level for own, level in zip(samples, levels, strict=True))
        for i in range(rounds)
    ]
    steady = [[time - shift for time, shift in zip(own, drift, strict=True)] for own in samples]
    # From successive differences, which slow drift does not inflate. 1.05 makes it a deviation.
    steps = [abs(b - a) for own in samples for a, b in itertools.pairwise(own)]
    noise = max(1.05 * statistics.median(steps or [0]), _IRRELEVANT / 2)
    scores = []
    for own in steady:
        # Interference only ever slows a launch down, so only the slow tail is cut.
        ceiling = sorted(own)[rounds // 4] + 3.5 * noise
        scores.append(statistics.fmean(time for time in own if time <= ceiling))
    return scores, noise * math.sqrt(2 / rounds)


def _standings(order: list[int], samples: list[list[float]]) -> list[Standing]:
    best = samples[order[0]]
    pace = statistics.median(best)
    standings = []
    for contestant in order:
        own = samples[contestant]
        behind = statistics.median(a - b for a, b in zip(own, best, strict=False))
        times = sorted(map(math.exp, own))
        spread = (times[len(own) * 3 // 4] - times[len(own) // 4]) / 2
        standings.append(Standing(contestant, math.exp(pace + behind), spread))
    return standings
