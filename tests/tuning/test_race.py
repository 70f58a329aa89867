"""The race's statistics, on simulated times."""

import random
from collections import Counter
from functools import partial

import pytest

from benchmarks.race import FIELDS, TickingClock, by_race, trials
from kbundle.tuning.race import race


def noisy(times, seed=0, outliers=0.03):
    rng, launches = random.Random(seed), []

    def measure(contestant):
        launches.append(contestant)
        drift = 1 + len(launches) / 10_000
        spike = 3 if rng.random() < outliers else 1
        return times[contestant] * drift * spike * rng.lognormvariate(0, 0.05)

    return measure, launches


@pytest.mark.parametrize("seed", range(5))
def test_crowded_field_gives_a_near_best_pick_in_19_launches_each(seed):
    times = [100 + n / 5 for n in random.Random(seed).sample(range(100), 100)]
    measure, launches = noisy(times, seed)
    standings = race(100, measure)
    assert times[standings[0].contestant] <= 102
    assert len(launches) <= 1900
    assert sorted(standing.contestant for standing in standings) == list(range(100))
    assert standings[0].time == min(standing.time for standing in standings)


def test_clear_loser_cannot_win_when_the_leaders_slow_down_later():
    counts = Counter()

    def measure(contestant):
        counts[contestant] += 1
        return 20 if contestant == 0 else 10 if counts[contestant] <= 3 else 100

    assert race(3, measure)[-1].contestant == 0
    assert counts[0] == 3


def test_close_leaders_get_a_longer_run_off_than_a_clear_one():
    (close, many), (clear, few) = noisy([100, 100, 300]), noisy([100, 200, 300])
    race(3, close)
    race(3, clear)
    assert Counter(many)[2] == 3
    assert 8 <= Counter(few)[0] <= 10 < 30 < Counter(many)[0]


def test_outlier_does_not_cost_the_best_its_place():
    spikes = [1000]
    standings = race(3, lambda n: spikes.pop() if n == 2 and spikes else [12, 11, 10][n])
    assert (standings[0].contestant, standings[0].time) == (2, pytest.approx(10))


def test_exact_tie_goes_to_the_first():
    assert race(30, lambda _: 0)[0].contestant == 0


def test_one_round_is_run_even_with_no_time():
    measure, launches = noisy([300, 100, 200], outliers=0)
    assert race(3, measure, lambda: True)[0].contestant == 1
    assert sorted(launches) == [0, 1, 2]


def test_lone_contestant_is_timed():
    [standing] = race(1, noisy([100])[0])
    assert standing.time == pytest.approx(100, rel=0.1)
    assert 0 < standing.spread < 15


@pytest.mark.parametrize("tick", [0.5, 1.024])
def test_clock_that_ticks_does_not_pass_for_one_without_noise(tick):
    near, _ = trials(
        by_race, FIELDS["all within 25%"], range(60), partial(TickingClock, tick), 1.03
    )
    assert near >= 0.95
