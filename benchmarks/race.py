"""How often the race picks a near-best candidate, and in how many launches.

Every timing here is simulated. This measures the race's statistics, and says nothing of a GPU.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.report import Row
from kbundle.tuning.race import race

CANDIDATES = 100
TRIALS = 200
BASELINE_SAMPLES = 100
NOISE = 0.05
OUTLIERS = 0.03
"""The share of launches that something else slows down, by 1.2 to 5 times."""
NEAR = 1.02
TICKS = (0.5, 1.024)

Field = Callable[[random.Random, int], float]
"""The true time of the nth candidate after the best, whose own is 1."""

FIELDS: dict[str, Field] = {
    "spread over 1x to 4x": lambda rng, _: 4 ** rng.random(),
    "30 within 10%, the rest to 3x": lambda rng, n: rng.uniform(*(1, 1.1) if n < 30 else (1.1, 3)),
    "all within 25%": lambda rng, _: rng.uniform(1, 1.25),
    "all within 10%": lambda rng, _: rng.uniform(1, 1.1),
    "one best, 10 just 2% to 4% behind": lambda rng, n: rng.uniform(
        *(NEAR, 1.04) if n <= 10 else (1.04, 2)
    ),
    "one best, all 99 others 2% to 10% behind": lambda rng, _: rng.uniform(NEAR, 1.1),
}


class Clock:
    """A GPU that loses 10% as it warms up, and whose speed swings by 5% either way on top."""

    def __init__(self, field: Field, seed: int) -> None:
        self._rng = rng = random.Random(seed)
        self.truth = [1.0, *(field(rng, n) for n in range(1, CANDIDATES))]
        rng.shuffle(self.truth)
        self._period, self._phase = rng.uniform(300, 3000), rng.random()
        self.launches = 0

    def measure(self, candidate: int) -> float:
        rng = self._rng
        self.launches += 1
        swing = 0.05 * math.sin(math.tau * (self.launches / self._period + self._phase))
        drift = 1.1 - 0.1 * math.exp(-self.launches / 1000) + swing
        outlier = rng.uniform(1.2, 5) if rng.random() < OUTLIERS else 1
        return 100 * self.truth[candidate] * drift * outlier * rng.lognormvariate(0, NOISE)


class TickingClock(Clock):
    """A steady GPU with a 4 us kernel and 1% of noise, whose events count whole ticks."""

    def __init__(self, tick: float, field: Field, seed: int) -> None:
        super().__init__(field, seed)
        self._tick = tick

    def measure(self, candidate: int) -> float:
        self.launches += 1
        time = 4 * self.truth[candidate] * self._rng.lognormvariate(0, 0.01)
        return math.floor(self._rng.random() + time / self._tick) * self._tick


def by_race(clock: Clock) -> int:
    for candidate in range(CANDIDATES):
        clock.measure(candidate)  # The launch whose output is checked.
    return race(CANDIDATES, clock.measure)[0].contestant


def by_baseline(clock: Clock) -> int:
    """The least median. It is interleaved too, or drift would make it an easy one to beat."""
    rounds = [list(map(clock.measure, range(CANDIDATES))) for _ in range(BASELINE_SAMPLES)]
    medians = [statistics.median(own) for own in zip(*rounds, strict=True)]
    return medians.index(min(medians))


def trials(
    pick: Callable[[Clock], int],
    field: Field,
    seeds: range,
    make: Callable[[Field, int], Clock] = Clock,
    within: float = NEAR,
) -> tuple[float, list[int]]:
    """The share of picks that were near the best, and the launches that each took."""
    clocks = [make(field, seed) for seed in seeds]
    near = sum(clock.truth[pick(clock)] <= within for clock in clocks)
    return near / len(clocks), [clock.launches for clock in clocks]


def run() -> Iterator[Row]:
    for name, field in FIELDS.items():
        theirs, (full, *_) = trials(by_baseline, field, range(TRIALS))
        ours, launches = trials(by_race, field, range(TRIALS))
        yield Row(
            what=f"Race on simulated timings, {CANDIDATES} candidates: {name}",
            baseline=f"{BASELINE_SAMPLES} samples each: {theirs:.1%} in {full:,} launches",
            measured=f"{statistics.fmean(launches):,.0f} launches, {max(launches):,} at most",
            result=f"{ours:.1%} of {TRIALS} picks within 2% of the best",
            target=f"95%, in {full // 5:,} launches",
            met=ours >= 0.95 and max(launches) <= full // 5,
        )
    for tick in TICKS:
        for name in ("spread over 1x to 4x", "all within 25%"):
            make = partial(TickingClock, tick)
            ours, launches = trials(by_race, FIELDS[name], range(TRIALS), make, 1.03)
            yield Row(
                what=f"Race on a simulated 4 us kernel, with ticks of {tick} us: {name}",
                baseline="",
                measured=f"{statistics.fmean(launches):,.0f} launches, {max(launches):,} at most",
                result=f"{ours:.1%} of {TRIALS} picks within 3% of the best",
                target="95%",
                met=ours >= 0.95,
            )
