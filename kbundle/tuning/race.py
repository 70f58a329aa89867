"""Finds the fastest of some candidates in few launches. It knows nothing of GPUs.

Everyone still in runs once a round, in a new order, so a drifting clock slows all alike. After
each heat the clear losers leave, and so do as many of the slowest as the remaining launches
require. The launches that this saves go to telling the leaders apart.
"""

import itertools
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

LAUNCHES_EACH = 19
"""The average that a large field may cost. A small one may cost MIN_LAUNCHES."""
MIN_LAUNCHES = 400
_MIN_ROUNDS, _MAX_ROUNDS = 3, 100
_RUN_OFF_ROUNDS = 8
_LEADERS = 2
_CLEARLY = 3.5
"""Standard errors behind the leader."""
_IRRELEVANT = 0.002
"""A relative difference that is not worth another launch."""
_STRETCH = 25
"""Consecutive launches over which the clock is taken to be steady."""
_COARSEST_TICK = 1.024
"""The largest step, in microseconds, in which a clock is taken to count."""


@dataclass(frozen=True)
class Standing:
    contestant: int
    time: float
    """At the clock's typical speed, so that those who left early can be compared too."""
    spread: float


def race(
    count: int,
    measure: Callable[[int], float],
    out_of_time: Callable[[], bool] = lambda: False,
    on_heat: Callable[[list[Standing]], None] = lambda _: None,
) -> list[Standing]:
    """Contestants 0 to `count - 1`, the winner first and then by how long they lasted.

    One round is always run. After that, `out_of_time` ends the race at the next launch.
    """
    shuffler, sheet = random.Random(0), _Sheet(count)
    active, out = list(range(count)), list[int]()
    launches = max(LAUNCHES_EACH * count, MIN_LAUNCHES)

    def run_round() -> bool:
        times = {}
        for contestant in shuffler.sample(active, len(active)):
            if sheet.rounds and out_of_time():
                return False
            times[contestant] = measure(contestant)
        sheet.add_round(times)
        return True

    heat = _MIN_ROUNDS
    while heat > 0:
        in_time = all(run_round() for _ in range(heat))
        launches -= heat * len(active)
        error = sheet.score()
        ranked = sorted(active, key=lambda contestant: (sheet.scores[contestant], contestant))
        bar = sheet.scores[ranked[0]] + _CLEARLY * error
        close = sum(sheet.scores[contestant] <= bar for contestant in ranked)
        # The runner-up stays for the run-off, so that both times are worth recording.
        run_off = sheet.rounds < _RUN_OFF_ROUNDS
        staying = min(max(close, _LEADERS * run_off), _affordable(launches, sheet.rounds))
        active, out[:0] = ranked[:staying], ranked[staying:]
        on_heat([sheet.standing(contestant) for contestant in active])
        if not in_time or not (run_off or (len(active) > 1 and error > _IRRELEVANT)):
            break
        heat = min(-(-sheet.rounds // 4), _MAX_ROUNDS - sheet.rounds, launches // len(active))
    # Whoever left was behind on fewer samples, and must not be recorded as ahead on that account.
    best = sheet.scores[active[0]]
    sheet.scores = [max(score, best) for score in sheet.scores]
    return [sheet.standing(contestant) for contestant in active + out]


def _affordable(launches: int, rounds: int) -> int:
    """How many may stay, if the field goes on shrinking in inverse proportion to the rounds."""
    return max(int(launches / (rounds * math.log(max(_MAX_ROUNDS / rounds, 1.01)))), _LEADERS)


class _Sheet:
    """The logarithm of every time so far, and what they say of each contestant."""

    def __init__(self, count: int) -> None:
        self._launches: list[tuple[int, float]] = []
        self._latest: dict[int, float] = {}
        self._changes: list[float] = []
        """Each difference but zero between one contestant's successive times."""
        self._steady: list[list[float]] = [[] for _ in range(count)]
        self.scores = [0.0] * count
        """Each one's typical log time, less drift and outliers."""
        self.rounds = 0

    def add_round(self, times: dict[int, float]) -> None:
        for contestant, time in times.items():
            self._launches.append((contestant, logarithm := math.log(max(time, 1e-3))))
            self._steady[contestant].append(logarithm)
            if change := round(abs(time - self._latest.get(contestant, time)), 3):
                self._changes.append(change)
        self._latest |= times
        self.rounds += 1

    def score(self) -> float:
        """Bring `scores` up to date, and return the standard error of a difference of leaders."""
        if self.rounds <= _MIN_ROUNDS:
            self.scores = list(map(statistics.median, self._steady))
        # A round of a large field is long enough for the clock to change within it.
        lags = [time - self.scores[contestant] for contestant, time in self._launches]
        usual = statistics.median(lags)
        self._steady = [[] for _ in self._steady]
        for start in range(0, len(lags), _STRETCH):
            drift = _midmean(lags[: start + _STRETCH][-_STRETCH:]) - usual
            for contestant, time in self._launches[start : start + _STRETCH]:
                self._steady[contestant].append(time - drift)
        # From successive differences, which outliers hardly inflate. 1.05 makes it a deviation.
        steps = [abs(b - a) for own in self._steady for a, b in itertools.pairwise(own)]
        # On a clock that ticks, most differences are zero however noisy the times are.
        tick = min(statistics.median(self._changes or [_COARSEST_TICK]), _COARSEST_TICK)
        half_tick = tick / 2 / math.exp(min(self.scores))
        noise = max(1.05 * statistics.median(steps or [0]), half_tick, _IRRELEVANT / 2)
        self.scores = [_typical(own, noise) for own in self._steady]
        return noise * math.sqrt(2 / self.rounds)

    def standing(self, contestant: int) -> Standing:
        times = sorted(map(math.exp, self._steady[contestant]))
        spread = (times[len(times) * 3 // 4] - times[len(times) // 4]) / 2
        return Standing(contestant, math.exp(self.scores[contestant]), spread)


def _midmean(values: list[float]) -> float:
    cut = len(values) // 4
    return sum(sorted(values)[cut : len(values) - cut]) / (len(values) - 2 * cut)


def _typical(times: list[float], noise: float) -> float:
    # Interference only ever slows a launch down, so only the slow tail is cut.
    ceiling = sorted(times)[len(times) // 4] + 3.5 * noise
    return statistics.fmean([time for time in times if time <= ceiling])
