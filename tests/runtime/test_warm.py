"""`warm` remembers as a launch does, and neither learns what only the other may do."""

import random

import pytest

import kbundle
from kbundle.bundle.reader import Bundle
from kbundle.runtime.launch.library import Library
from kbundle.runtime.launch.resolver import Resolver
from kbundle.runtime.launch.uses import listening
from tests.double import H100
from tests.runtime.probes import Interface, new_stream, use_gpu
from tests.runtime.test_shortlists import Dispatching, random_family


@pytest.mark.parametrize("make", [kbundle.empty, kbundle.meta])
def test_only_the_first_size_of_each_candidate_is_resolved_in_full(kernels, monkeypatch, make):
    resolve, calls = Resolver.resolve, []
    monkeypatch.setattr(Resolver, "resolve", lambda *a, **k: calls.append(a) or resolve(*a, **k))
    for n in range(1, 500):
        kernels["scale"].warm(make(8), 1.0, n)
    assert len(calls) == kernels.clear() == 2


@pytest.mark.parametrize("seed", range(12))
def test_a_seasoned_warm_chooses_records_and_fails_as_a_first_one(everything, double, seed):
    rng, bundle = random.Random(seed), Bundle(everything)
    observer = Dispatching(random_family(rng, bundle.family("scale")))
    seasoned, plain = (Resolver(bundle, None, [observer]) for _ in range(2))
    kernel = Library(seasoned)["scale"]

    def outcome(kernel, args, keywords):
        told = []
        observer.chose = lambda choice: told.append("chose")
        try:
            with listening(lambda c, n: uses.append((c.variant, c.bucket, c.request, n))):
                kernel.warm(*args, **keywords)
        except kbundle.Error as error:
            return type(error), str(error), told
        return uses.pop()

    uses = []
    for _ in range(80):
        x = kbundle.meta(rng.randrange(1, 2000), rng.choice(["float32", "int32"]))
        args = x, rng.choice([1.0, 3.0, 1e39]), rng.choice([rng.randrange(5000), 2**31, 7])
        keywords = rng.choice([{}] * 4 + [{"grid": 3}, {"block": 2000}, {"shared": -1}])
        assert outcome(kernel, args, keywords) == outcome(Library(plain)["scale"], args, keywords)
    assert seasoned.residency.candidates() == plain.residency.candidates()
    assert double.launches == uses == []


def test_a_warmed_placeholder_still_cannot_be_launched(kernels):
    kernels["scale"].warm(x := kbundle.meta(8), 1.0, 8)
    with pytest.raises(kbundle.ArgumentError, match="is a placeholder"):
        kernels["scale"](x, 1.0, 8)


def test_a_placeholder_warms_whichever_gpu_is_current_and_again_after_eviction(pruned, double):
    double.reset([H100, H100])
    kernels = kbundle.load(pruned)
    for gpu in (0, 1, 1):
        use_gpu(gpu)
        kernels["scale"].warm(kbundle.meta(8), 1.0, 8)
    assert kernels.stats.loads == 2
    assert (kernels.clear(), kernels.stats.resident_bytes) == (1, 0)
    kernels["scale"].warm(kbundle.meta(8), 1.0, 8)
    assert kernels.stats.loads == 3


def test_warming_makes_no_stream_wait(kernels, double):
    x, stream = Interface(kbundle.empty(8), stream=new_stream()), new_stream()
    for _ in range(2):
        kernels["pointers"].warm(x, None, None, stream=stream)
    assert double.waits == []
