"""Finds the fastest of some contestants in few launches. It knows nothing of GPUs.

Each remaining contestant runs once a round, in a new order, so a drifting clock slows all alike. A
*heat* is a few rounds. After each heat the clear losers are eliminated, along with as many of the
slowest as the budget of launches requires. The launches that this saves go to telling the leaders
apart.
"""

import itertools
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

LAUNCHES_EACH = 19
"""The budget of launches for each contestant, on average. A race gets at least MIN_LAUNCHES."""
MIN_LAUNCHES = 400
_MIN_ROUNDS, _MAX_ROUNDS = 3, 100
_RUN_OFF_ROUNDS = 8
_LEADERS = 2
_ELIMINATION_MARGIN = 3.5
"""A contestant is a clear loser when it is this many standard errors behind the leader."""
_NEGLIGIBLE = 0.002
"""A relative difference that is not worth another launch."""
_DRIFT_WINDOW = 25
"""The number of consecutive launches over which the clock is taken to be steady."""
_COARSEST_TICK = 1.024
"""The largest step, in microseconds, in which a clock is taken to count."""


@dataclass(frozen=True)
class Standing:
    contestant: int
    time: float
    """The time, corrected for drift, so that contestants eliminated early can be compared too."""
    spread: float


def race(
    count: int,
    measure: Callable[[int], float],
    out_of_time: Callable[[], bool] = lambda: False,
    on_heat: Callable[[list[Standing]], None] = lambda _: None,
) -> list[Standing]:
    """Rank contestants 0 to `count - 1`: the winner first, and then by how long each lasted.

    One round is always run. After that, `out_of_time` ends the race at the next launch.
    """
    shuffler, samples = random.Random(0), _Samples(count)
    active, out = list(range(count)), list[int]()
    launches = max(LAUNCHES_EACH * count, MIN_LAUNCHES)

    def run_round() -> bool:
        times = {}
        for contestant in shuffler.sample(active, len(active)):
            if samples.rounds and out_of_time():
                return False
            times[contestant] = measure(contestant)
        samples.add_round(times)
        return True

    heat = _MIN_ROUNDS
    while heat > 0:
        in_time = all(run_round() for _ in range(heat))
        launches -= heat * len(active)
        error = samples.score()
        ranked = sorted(active, key=lambda contestant: (samples.scores[contestant], contestant))
        bar = samples.scores[ranked[0]] + _ELIMINATION_MARGIN * error
        close = sum(samples.scores[contestant] <= bar for contestant in ranked)
        # The runner-up stays for the run-off, so that both times are worth recording.
        run_off = samples.rounds < _RUN_OFF_ROUNDS
        staying = min(max(close, _LEADERS * run_off), _affordable(launches, samples.rounds))
        active, out[:0] = ranked[:staying], ranked[staying:]
        on_heat([samples.standing(contestant) for contestant in active])
        if not in_time or not (run_off or (len(active) > 1 and error > _NEGLIGIBLE)):
            break
        heat = min(-(-samples.rounds // 4), _MAX_ROUNDS - samples.rounds, launches // len(active))
    # A contestant that was eliminated has fewer samples, and must not be recorded as faster than
    # the winner on that account.
    best = samples.scores[active[0]]
    samples.scores = [max(score, best) for score in samples.scores]
    return [samples.standing(contestant) for contestant in active + out]


def _affordable(launches: int, rounds: int) -> int:
    """Return how many contestants may stay, given the launches that are left.

    It assumes that their number goes on shrinking in inverse proportion to the rounds.
    """
    return max(int(launches / (rounds * math.log(max(_MAX_ROUNDS / rounds, 1.01)))), _LEADERS)


class _Samples:
    """The logarithm of every time measured so far, and each contestant's score."""

    def __init__(self, count: int) -> None:
        self._launches: list[tuple[int, float]] = []
        self._latest: dict[int, float] = {}
        self._changes: list[float] = []
        """The non-zero differences between a contestant's successive times."""
        self._corrected: list[list[float]] = [[] for _ in range(count)]
        """Each contestant's log times, with the clock's drift subtracted."""
        self.scores = [0.0] * count
        """Each contestant's typical log time, without drift and outliers."""
        self.rounds = 0

    def add_round(self, times: dict[int, float]) -> None:
        for contestant, time in times.items():
            self._launches.append((contestant, logarithm := math.log(max(time, 1e-3))))
            self._corrected[contestant].append(logarithm)
            if change := round(abs(time - self._latest.get(contestant, time)), 3):
                self._changes.append(change)
        self._latest |= times
        self.rounds += 1

    def score(self) -> float:
        """Update `scores`, and return the standard error of the difference between two leaders."""
        if self.rounds <= _MIN_ROUNDS:
            self.scores = list(map(statistics.median, self._corrected))
        # A round of a large field is long enough for the clock to change within it.
        lags = [time - self.scores[contestant] for contestant, time in self._launches]
        usual = statistics.median(lags)
        self._corrected = [[] for _ in self._corrected]
        for start in range(0, len(lags), _DRIFT_WINDOW):
            drift = _midmean(lags[: start + _DRIFT_WINDOW][-_DRIFT_WINDOW:]) - usual
            for contestant, time in self._launches[start : start + _DRIFT_WINDOW]:
                self._corrected[contestant].append(time - drift)
        # Noise is estimated from successive differences, which outliers hardly inflate. 1.05 times
        # their median is a standard deviation.
        steps = [abs(b - a) for own in self._corrected for a, b in itertools.pairwise(own)]
        # On a clock that ticks, most differences are zero however noisy the times are.
        tick = min(statistics.median(self._changes or [_COARSEST_TICK]), _COARSEST_TICK)
        half_tick = tick / 2 / math.exp(min(self.scores))
        noise = max(1.05 * statistics.median(steps or [0]), half_tick, _NEGLIGIBLE / 2)
        self.scores = [_typical(own, noise) for own in self._corrected]
        return noise * math.sqrt(2 / self.rounds)

    def standing(self, contestant: int) -> Standing:
        times = sorted(map(math.exp, self._corrected[contestant]))
        spread = (times[len(times) * 3 // 4] - times[len(times) // 4]) / 2
        return Standing(contestant, math.exp(self.scores[contestant]), spread)


def _midmean(values: list[float]) -> float:
    cut = len(values) // 4
    return sum(sorted(values)[cut : len(values) - cut]) / (len(values) - 2 * cut)


def _typical(times: list[float], noise: float) -> float:
    # Interference only ever slows a launch down, so only the slow tail is cut.
    ceiling = sorted(times)[len(times) // 4] + 3.5 * noise
    return statistics.fmean([time for time in times if time <= ceiling])
