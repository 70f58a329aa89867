"""A kernel that has seen many calls answers exactly as one that has seen none."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.model.bounded import CAPACITY
from kbundle.model.candidates import bucket_order
from kbundle.model.catalog import Family
from kbundle.model.devices import find_device
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.model.winner_index import WinnerIndex
from kbundle.model.winners import Winner
from kbundle.runtime.launch.library import Library
from kbundle.runtime.launch.resolver import Observer, Resolver
from kbundle.runtime.launch.uses import listening
from tests.runtime.probes import Interface

CONDITIONS = [
    "n <= THREADS * 8",
    "n % 3 or THREADS > 128",
    "THREADS != 256",
    "x.shape[0] > THREADS or T == 'int'",
    "1000 // (n - 7) < THREADS",
    "THREADS < 512 or 1 // (THREADS - 512)",
    "aligned(x, 16) or THREADS == 64",
    "factor < 2 or sm_count > THREADS",
]
CHOICES = {
    "tune_by": [[], ["pow2(n)"], ["pow2(n)", "cdiv(x.size, 100)"], ["n % 5 - 2", "ctype(x)"]],
    "grid": [["cdiv(n, THREADS)"], ["n - 3"], ["1", "n * THREADS"], ["n / 2"], []],
    "block": [["THREADS"], ["THREADS"], ["THREADS + n % 2 * 600"], ["min(n, THREADS)"]],
    "shared": [None, None, "THREADS * 300", "n * THREADS"],
    "cluster": [[], [], [], ["2"], ["1 + n % 2"]],
    "cooperative": [False, False, True],
    "infer": [{"T": "ctype(x)"}, {"T": "ctype(x) if n % 4 else 'int'"}],
}


class Dispatching(Observer):
    """Serves `scale` under other rules and winners, and counts the calls resolved in full."""

    def __init__(self, family):
        self.served, self.resolved, self.choices = family, 0, []

    def family(self, kernel, stored):
        return self.served

    def before(self, resolver, call, operation):
        self.resolved += 1

    def used(self, choice, launches):
        self.choices.append(choice)


def changed(rules, **changes):
    return Rules.read(rules.name, json.loads(json.dumps({**rules.to_json(), **changes})))


def random_family(rng, stored):
    changes = {key: rng.choice(options) for key, options in CHOICES.items()}
    changes["where"] = rng.sample(CONDITIONS, rng.randrange(3))
    rules = changed(stored.rules, **changes)
    values = [-2, -1, 0, 1, 2, 3, 16, 64, 512, 4096, "float"]
    winners = [
        Winner.numbered(
            rules,
            bucket=tuple(rng.choice(values) for _ in rules.tune_by),
            ordinal=rng.randrange(rules.space.size),
            device=find_device("h100"),
            target=Target(90),
            times=(None, None),
        )
        for _ in range(rng.choice([0, 3, 40]))
    ]
    return Family(rules, tuple(winners))


def outcome(kernel, observer, double, args, keywords):
    before = len(double.launches)
    try:
        with listening(observer.used):
            kernel(*args, **keywords)
    except kbundle.Error as error:
        return type(error), str(error)
    choice = observer.choices[-1]
    chosen = choice.variant.candidate, choice.bucket, choice.geometry, choice.request
    launches = double.launches[before:]
    return chosen, [(s.function, s.grid, s.block, s.shared, s.arguments) for s in launches]


@pytest.mark.parametrize("seed", range(40))
def test_the_fast_path_equals_the_plain_one_errors_included(everything, pruned, double, seed):
    rng = random.Random(seed)
    bundle = Bundle(pruned if seed % 4 == 0 else everything)
    family = random_family(rng, bundle.family("scale"))
    pinned = rng.choice([{}, {}, {}, {"THREADS": 128}, {"T": "float"}])
    observer, reference = Dispatching(family), Dispatching(family)
    seasoned = Library(Resolver(bundle, None, [observer]))["scale"].specialize(**pinned)
    plain = Resolver(bundle, None, [reference])
    arrays = [kbundle.empty(2000, dtype) for dtype in ("float32", "float32", "int32")]
    for _ in range(150):
        x = rng.choice(arrays)[rng.choice([0, 0, 1]) : rng.randrange(1, 2000)]
        n = rng.choice([rng.randrange(12), rng.randrange(5000), 2 ** rng.randrange(33)])
        args = x, rng.choice([1.0, 1.0, 3.0, 1e39]), rng.choice([int] * 5 + [np.int64])(n)
        keywords = rng.choice([{}] * 6 + [{"grid": n % 9}, {"block": n % 2000}, {"shared": n}])
        fresh = Library(plain)["scale"].specialize(**pinned)
        expected = outcome(fresh, reference, double, args, keywords)
        assert outcome(seasoned, observer, double, args, keywords) == expected
    assert reference.resolved == 150


def test_new_shapes_and_buckets_are_not_resolved_in_full_and_memory_stays_bounded(
    everything, double
):
    bundle = Bundle(everything)
    stored = bundle.family("scale")
    rules = changed(stored.rules, tune_by=["n"])
    winners = tuple(replace(winner, ordinal=0) for winner in stored.winners)
    observer = Dispatching(Family(rules, winners))
    scale, x = Library(Resolver(bundle, None, [observer]))["scale"], kbundle.empty(8)
    double.quiet()
    for n in range(1, 3 * CAPACITY):
        scale(x, 1.0, n)
    assert observer.resolved == 1
    (memo,) = scale._memo.kinds.values()
    assert CAPACITY * 0.8 < len(memo.answers) <= CAPACITY


def test_a_call_with_too_many_arguments_leaves_foreign_arrays_on_the_fast_path(pruned, double):
    bundle = Bundle(pruned)
    observer = Dispatching(bundle.family("row"))
    row, x = Library(Resolver(bundle, None, [observer]))["row"], kbundle.empty((2, 32))
    with pytest.raises(kbundle.ArgumentError, match="takes 1 arguments"):
        row(x, 1)
    for _ in range(3):
        row(Interface(x))
    assert (observer.resolved, len(double.launches)) == (1, 3)


def test_evicting_from_one_library_leaves_anothers_memo_alone(pruned, double):
    bundle = Bundle(pruned)
    observer = Dispatching(bundle.family("scale"))
    one, other = Library(Resolver(bundle, None, [observer])), kbundle.load(pruned)
    args = kbundle.empty(8), 1.0, 8
    for library in (one, other):
        library["scale"](*args)
    assert other.clear() == 1
    one["scale"](*args)
    assert observer.resolved == 1
    assert one.clear() == 1
    one["scale"](*args)
    assert observer.resolved == 2


def distance(one, other):
    unlike, larger, smaller = 0, 1, 1
    for a, b in zip(one, other, strict=True):
        if a != b and (isinstance(a, str) or isinstance(b, str) or a * b <= 0):
            unlike += 1
        elif a != b:
            larger, smaller = larger * max(abs(a), abs(b)), smaller * min(abs(a), abs(b))
    return unlike, larger / smaller


@pytest.mark.parametrize("rank", range(4))
def test_the_index_gives_winners_in_the_order_that_sorting_them_would(rank):
    rng = random.Random(rank)
    values = [-8, -2, 0, 0.5, 1, 2, 3, 4, 6, 8, 16, 64, 1000, "a", "b"]

    def bucket():
        return tuple(rng.choice(values) for _ in range(rank))

    for _ in range(100):
        table = {bucket(): rng.randrange(12) for _ in range(rng.randrange(60))}
        index, larger_first = WinnerIndex(table), sorted(table, key=bucket_order, reverse=True)
        for asked in (bucket() for _ in range(10)):
            nearest = sorted(larger_first, key=lambda other: distance(other, asked))
            assert [*index.nearest_first(asked)] == [*dict.fromkeys(map(table.get, nearest))]
